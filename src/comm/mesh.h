// Messages between ranks, in host memory. A process runs some neighbouring ranks as threads, and
// reaches the others through MPI.
#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "comm/launch.h"
#include "comm/message.h"

namespace warploom {

inline constexpr int kMaxRanks = 512;

// The engine shares rank 0's address. Only it sends orders, and only it receives reports.
enum class Channel : uint8_t { kOrders, kReports, kData, kPages };
inline constexpr int kChannels = 4;

struct Address {
  int from;
  int to;
  Channel channel;
};

// Any thread may call any method. Messages with one address arrive in order.
class Mesh {
 public:
  // The processes divide `ranks`. With several, it waits for all, as does the destructor.
  Mesh(int ranks, const Launch& launch);
  ~Mesh();
  Mesh(const Mesh&) = delete;
  Mesh& operator=(const Mesh&) = delete;

  int first_local_rank() const;
  int local_ranks() const;

  void send(const Address& address, Message message);  // Never waits for the receiver.
  Message receive(const Address& address);
  // From whichever rank sent one first. Sets `address.from`.
  Message receive_any(Address& address);

  // Every receive then throws Error with the first reason, on every rank. Where there are several
  // processes, all exit a second later with status 1.
  void fail(const std::string& reason);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace warploom
