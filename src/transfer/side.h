// What the giver and the taker have in common. Both live on the transfer's thread.
#pragma once

#include <atomic>
#include <chrono>
#include <memory>
#include <string>
#include <vector>

#include "transfer/lender.h"
#include "transfer/network.h"

namespace warploom {

// How long a request's other half may take to show up, and a peer to say hello.
inline constexpr std::chrono::seconds kGrace{2};

struct TransferCounts {
  std::atomic<int64_t> pages = 0;   // Given or taken, in all their layers.
  std::atomic<int64_t> misses = 0;  // Offers that expired, or prompts not taken in full.
};

// One request's part in a transfer.
struct Errand {
  Prompt prompt;
  std::string giver;  // Its name, as the request gave it. Only for a taker.
};

class Side : public Network::Listener {
 public:
  using Clock = std::chrono::steady_clock;

  struct Means : Lender {
    Network& network;
    TransferCounts& counts;
    std::string fingerprint;
    Clock::duration timeout;
  };

  virtual void on_loan(const std::shared_ptr<const Errand>& errand, Loan loan) = 0;
  // Does all that can be done now. Returns whether it waits for something that cannot wake it.
  virtual bool work() = 0;
};

std::unique_ptr<Side> make_giver(Side::Means means, std::string name);
std::unique_ptr<Side> make_taker(Side::Means means, const std::vector<HostAndPort>& peers);

}  // namespace warploom
