#pragma once

#include <condition_variable>
#include <functional>
#include <mutex>

#include "base/workers.h"

namespace warploom {

// Threads that fill a step's masks while its forward pass runs. Unlike a ThreadPool's, they work
// while their caller does something else, and they never spin: the cores belong to the kernels.
class MaskThreads {
 public:
  MaskThreads(int threads, std::function<void(int index)> fill);  // `fill` must not throw.

  void start(int count);  // Calls `fill` for each index in [0, count).
  void finish();          // Helps with what is left, and waits for the rest.

 private:
  void work(std::unique_lock<std::mutex>& lock);

  std::function<void(int)> fill_;
  std::condition_variable finished_;
  int count_ = 0;
  int next_ = 0;
  int done_ = 0;
  Workers workers_;
};

}  // namespace warploom
