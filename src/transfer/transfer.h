// Moves prompts' pages from a prefill server's cache to a decode server's, on a thread of its own.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "scheduler/request.h"
#include "transfer/address.h"
#include "transfer/lender.h"

namespace warploom {

struct TransferOptions {
  HostAndPort place{"127.0.0.1", 5600};  // Where a giver listens. Port 0 picks a free one.
  std::vector<HostAndPort> peers;        // The only givers that a taker connects to.
  // For which an offer waits for its claim, and a claim for its next piece.
  double timeout_seconds = 30;
};

struct TransferStats {
  Handover handover = Handover::kNone;
  int64_t pages = 0;   // Given or taken.
  int64_t misses = 0;  // Offers that expired, or prompts that were not taken in full.
};

// Any thread may call any method.
class Transfer {
 public:
  // Throws InputError without UCX, or if it cannot listen. It ends no loan when it is destroyed.
  Transfer(const TransferOptions& options, Lender lender);
  ~Transfer();
  Transfer(const Transfer&) = delete;
  Transfer& operator=(const Transfer&) = delete;

  // A giver's. Its name stays the same when it restarts, as the router remembers it.
  const std::string& name() const;
  const HostAndPort& place() const;

  // For a request whose prompt and salt are final. A taker takes from the peer called `giver`.
  Borrower borrower_for(const Request& request, std::string giver) const;

  TransferStats stats() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace warploom
