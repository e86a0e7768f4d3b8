#pragma once

#include <memory>

namespace warploom {

// Threads that spin briefly between jobs, then sleep. One thread at a time gives it jobs.
class ThreadPool {
 public:
  explicit ThreadPool(int threads);  // The caller of `run` counts as one of them.
  ~ThreadPool();
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;

  int threads() const;

  // Calls task(index, thread) for each index in [0, count), and waits for all. Thread t goes up
  // through the t-th equal share of the indices, so like jobs find their data in the same core's
  // cache. It then helps with the other shares, from their ends. The first exception is rethrown.
  template <typename Task>
  void run(int count, const Task& task) {
    run_erased(count, &task, [](const void* erased, int index, int thread) {
      (*static_cast<const Task*>(erased))(index, thread);
    });
  }

 private:
  using Call = void (*)(const void* task, int index, int thread);
  void run_erased(int count, const void* task, Call call);

  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace warploom
