#pragma once

#include <cstddef>
#include <cstdint>
#include <mutex>

namespace warploom {

class Service;

inline constexpr size_t kMaxWaitingBytes = size_t{512} << 20;

// Bounds the requests that wait for a request thread, each with its whole body. It has as many
// places as the service admits sequences. Any thread may call it.
class WaitingRoom {
 public:
  explicit WaitingRoom(const Service& service) : service_(service) {}

  void enter(size_t body_bytes);  // Throws the 429.
  void leave(size_t body_bytes);

 private:
  const Service& service_;
  std::mutex mutex_;
  int64_t requests_ = 0;
  size_t bytes_ = 0;
};

}  // namespace warploom
