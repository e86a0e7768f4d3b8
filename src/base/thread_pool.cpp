#include "base/thread_pool.h"

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <exception>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

namespace warploom {
namespace {

// Longer than the gap between two steps of a busy engine.
constexpr auto kSpinTime = std::chrono::milliseconds(1);
constexpr size_t kCacheLineBytes = 64;

// Whether `ready` came true within some microseconds. Otherwise this thread has offered its core
// to others, one of which may be the thread that it waits for.
template <typename Ready>
bool spin(const Ready& ready) {
  for (int i = 0; i < 512; ++i) {
    if (ready()) return true;
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
  }
  std::this_thread::yield();
  return false;
}

}  // namespace

// A job ends when its tasks have, so it never waits for a worker that is asleep or has no core.
struct ThreadPool::State {
  // The job's count above the next index. Whoever draws an index below the count knows that the
  // job cannot end without it, and may then read `task` and `call`.
  alignas(kCacheLineBytes) std::atomic<uint64_t> ticket = 0;
  const void* task = nullptr;
  Call call = nullptr;
  alignas(kCacheLineBytes) std::atomic<int> finished = 0;

  alignas(kCacheLineBytes) std::atomic<int> sleepers = 0;
  std::mutex mutex;
  std::condition_variable_any wake;
  uint64_t wakings = 0;
  std::exception_ptr failure;
  std::vector<std::jthread> workers;  // Last, so that they stop before the rest is destroyed.

  static bool is_valid(uint64_t drawn) { return static_cast<uint32_t>(drawn) < (drawn >> 32); }
  bool has_work() const { return is_valid(ticket.load()); }

  void work(int thread) {
    int done = 0;
    for (uint64_t drawn = ticket++; is_valid(drawn); drawn = ticket++, ++done) {
      try {
        call(task, static_cast<int>(static_cast<uint32_t>(drawn)), thread);
      } catch (...) {
        const std::lock_guard lock(mutex);
        if (!failure) failure = std::current_exception();
      }
    }
    if (done > 0) finished += done;
  }

  void await_work(const std::stop_token& stop) {
    const auto ready = [&] { return has_work(); };
    const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
    while (std::chrono::steady_clock::now() < deadline) {
      if (spin(ready)) return;
    }
    std::unique_lock lock(mutex);
    ++sleepers;
    // Any new job ends the sleep, even one that is over by then: more are likely to follow.
    const uint64_t seen = wakings;
    wake.wait(lock, stop, [&] { return wakings != seen || has_work(); });
    --sleepers;
  }
};

ThreadPool::ThreadPool(int threads) : state_(std::make_unique<State>()) {
  for (int thread = 1; thread < threads; ++thread) {
    state_->workers.emplace_back([state = state_.get(), thread](const std::stop_token& stop) {
      while (!stop.stop_requested()) {
        state->await_work(stop);
        state->work(thread);
      }
    });
  }
}

ThreadPool::~ThreadPool() {
  for (std::jthread& worker : state_->workers) worker.request_stop();
}

int ThreadPool::threads() const { return static_cast<int>(state_->workers.size()) + 1; }

void ThreadPool::run_erased(int count, const void* task, Call call) {
  if (count <= 0) return;
  if (count == 1) return call(task, 0, 0);
  State& state = *state_;
  state.task = task;
  state.call = call;
  state.finished.store(0, std::memory_order_relaxed);
  state.ticket = static_cast<uint64_t>(count) << 32;
  if (state.sleepers > 0) {
    const std::lock_guard lock(state.mutex);
    ++state.wakings;
    state.wake.notify_all();
  }
  state.work(0);
  while (!spin([&] { return state.finished == count; })) {
  }
  if (state.failure) std::rethrow_exception(std::exchange(state.failure, nullptr));
}

}  // namespace warploom
