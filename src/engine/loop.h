#pragma once

#include <chrono>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <thread>
#include <unordered_map>
#include <vector>

#include "engine/engine.h"
#include "engine/mask_threads.h"
#include "engine/worker.h"
#include "scheduler/scheduler.h"

namespace warploom {

// The engine's thread: it moves requests into a replica's scheduler, steps to the worker, and
// events to their sinks. The methods are as in Engine, for requests that have been validated.
class Loop {
 public:
  Loop(const SchedulerOptions& options, Worker worker);
  ~Loop() { stop(); }
  Loop(const Loop&) = delete;
  Loop& operator=(const Loop&) = delete;

  std::vector<RequestId> submit(std::vector<Engine::Submission> submissions);
  void cancel(RequestId id);
  void end_loan(const LoanEnd& end);
  EngineStats stats() const;
  std::optional<std::string> failure() const;
  std::chrono::steady_clock::duration stalled_for() const;
  std::chrono::steady_clock::duration stuck_for() const;

  void stop();  // Cancels what is unfinished, and waits for the worker and the thread.

 private:
  using Clock = std::chrono::steady_clock;

  struct Receiver {
    EventSink sink;
    int replica = 0;
    std::optional<Clock::time_point> scheduled;
  };

  struct Arrival {
    RequestId id = 0;
    Engine::Submission submission;
  };

  void run();
  bool take_mail();
  bool has_work() const;
  void set_stuck(int replica, bool is_stuck);
  bool has_steps_in_flight() const;
  void advance();
  bool submit_steps();
  void submit_step(int replica, const Step& step);
  void retire_step();
  void start_masks(int replica, int count);
  void finish_masks();
  void publish_stats();
  void deliver(std::span<RequestEvent> events);
  void finish_all(Event last);

  // The thread's own.
  size_t mask_words_;
  Worker worker_;
  std::deque<Scheduler> schedulers_;         // These four, for each replica.
  std::vector<int> later_masks_;             // Of the step after its oldest.
  std::vector<Clock::time_point> progress_;  // When it last ended a step, or got work.
  std::vector<bool> is_stuck_;               // It awaits loans, since that time.
  std::unordered_map<RequestId, Receiver> receivers_;
  std::vector<MaskWord> masks_;
  int masked_replica_ = 0;
  MaskThreads mask_threads_;  // They use its scheduler and masks_ from start_masks to finish_masks.

  // Shared. No sink is called or destroyed under the mutex.
  mutable std::mutex mutex_;
  std::condition_variable has_mail_;
  std::vector<Arrival> arrivals_;
  std::vector<RequestId> cancellations_;
  std::vector<LoanEnd> loan_ends_;
  RequestId next_id_ = 1;
  bool stopping_ = false;
  std::optional<std::string> failure_;
  EngineStats stats_;
  std::optional<Clock::time_point> busy_since_;   // The oldest progress of a replica with work,
  std::optional<Clock::time_point> stuck_since_;  // and of one that is stuck.

  std::thread thread_;  // Last, so that it starts with everything else in place.
};

}  // namespace warploom
