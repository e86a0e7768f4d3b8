#include "base/thread_pool.h"

#include <atomic>
#include <chrono>
#include <cstdint>
#include <exception>
#include <mutex>
#include <optional>
#include <thread>
#include <utility>
#include <vector>

#include "base/math.h"
#include "base/workers.h"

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

// One thread's tasks that nobody has taken. It has a cache line of its own, so the owner takes them
// without a word with the other cores.
class alignas(kCacheLineBytes) Share {
 public:
  void assign(uint32_t begin, uint32_t end) {
    range_.store({begin, end}, std::memory_order_release);
  }

  bool has_tasks() const {
    const Range range = range_.load();
    return range.begin < range.end;
  }

  // The owner takes the first, and others the last.
  std::optional<int> take(bool first) {
    for (Range range = range_.load(); range.begin < range.end;) {
      const Range rest =
          first ? Range{range.begin + 1, range.end} : Range{range.begin, range.end - 1};
      if (range_.compare_exchange_weak(range, rest))
        return static_cast<int>(first ? range.begin : rest.end);
    }
    return std::nullopt;
  }

 private:
  struct alignas(uint64_t) Range {
    uint32_t begin;
    uint32_t end;
  };
  std::atomic<Range> range_{};
};

}  // namespace

// A job ends when its tasks have, so it never waits for a worker that is asleep or has no core.
struct ThreadPool::State {
  explicit State(int threads) : shares(threads) {}

  // Whoever takes a task knows that the job cannot end without it, and may then read `task` and
  // `call`.
  std::vector<Share> shares;
  alignas(kCacheLineBytes) const void* task = nullptr;
  Call call = nullptr;
  alignas(kCacheLineBytes) std::atomic<int> finished = 0;

  alignas(kCacheLineBytes) std::atomic<int> sleepers = 0;
  uint64_t wakings = 0;
  std::exception_ptr failure;
  Workers workers;

  void work(int thread) {
    int done = 0;
    for (size_t i = 0; i < shares.size(); ++i) {
      Share& share = shares[(thread + i) % shares.size()];
      while (const std::optional<int> index = share.take(i == 0)) {
        try {
          call(task, *index, thread);
        } catch (...) {
          const std::lock_guard lock(workers.mutex());
          if (!failure) failure = std::current_exception();
        }
        ++done;
      }
    }
    if (done > 0) finished += done;
  }

  // False when the pool ends.
  bool await_work(int thread) {
    const auto ready = [&] { return shares[thread].has_tasks(); };
    const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
    while (std::chrono::steady_clock::now() < deadline) {
      if (spin(ready)) return true;
    }
    std::unique_lock lock(workers.mutex());
    ++sleepers;
    // Any new job ends the sleep, even one that is over by then: more are likely to follow.
    const uint64_t seen = wakings;
    const bool goes_on = workers.wait(lock, [&] { return wakings != seen || ready(); });
    --sleepers;
    return goes_on;
  }
};

ThreadPool::ThreadPool(int threads) : state_(std::make_unique<State>(threads)) {
  for (int thread = 1; thread < threads; ++thread) {
    state_->workers.add([state = state_.get(), thread] {
      while (state->await_work(thread)) state->work(thread);
    });
  }
}

ThreadPool::~ThreadPool() = default;

int ThreadPool::threads() const { return static_cast<int>(state_->shares.size()); }

void ThreadPool::run_erased(int count, const void* task, Call call) {
  if (count <= 0) return;
  if (count == 1) return call(task, 0, 0);
  State& state = *state_;
  state.task = task;
  state.call = call;
  state.finished.store(0, std::memory_order_relaxed);
  const auto edge = [&](int64_t thread) {
    return static_cast<uint32_t>(ceil_div<int64_t>(count * thread, threads()));
  };
  for (int thread = 0; thread < threads(); ++thread) {
    state.shares[thread].assign(edge(thread), edge(thread + 1));
  }
  // A write, so that a worker is either counted here or sees its share before it sleeps.
  if (state.sleepers.fetch_add(0) > 0) {
    const std::lock_guard lock(state.workers.mutex());
    ++state.wakings;
    state.workers.wake();
  }
  state.work(0);
  while (!spin([&] { return state.finished == count; })) {
  }
  if (state.failure) std::rethrow_exception(std::exchange(state.failure, nullptr));
}

}  // namespace warploom
