#pragma once

#include <condition_variable>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

namespace warploom {

// Threads that sleep until there is work, with the mutex that guards it. They end with this object,
// so declare it after all that they use.
//
// A wait on a std::stop_token would do the same, but with GCC 12's library on Windows it can miss
// its last wake-up, and then the program never exits.
class Workers {
 public:
  ~Workers() {
    const std::scoped_lock lock(mutex_);
    ending_ = true;
    woken_.notify_all();
  }

  // `body` must return once wait() is false.
  template <typename Body>
  void add(Body body) {
    threads_.emplace_back(std::move(body));
  }

  std::mutex& mutex() { return mutex_; }

  // Sleeps until `has_work`, which is called under the lock. False means that it is time to end.
  template <typename HasWork>
  bool wait(std::unique_lock<std::mutex>& lock, const HasWork& has_work) {
    woken_.wait(lock, [&] { return ending_ || has_work(); });
    return !ending_;
  }

  void wake() { woken_.notify_all(); }

 private:
  std::mutex mutex_;
  std::condition_variable woken_;
  bool ending_ = false;
  std::vector<std::jthread> threads_;  // Last, so that they are joined before the rest goes.
};

}  // namespace warploom
