#pragma once

#include <chrono>
#include <condition_variable>
#include <deque>
#include <future>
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
#include "scheduler/replicas.h"

namespace warploom {

// Called on the engine's thread.
struct LoopHooks {
  // Before a request is scheduled. Returns the weights' version, or throws to refuse the request.
  std::function<std::string(Request&)> admit = [](Request&) { return std::string(); };
  std::function<void(PageMove)> start_move;  // With a host tier. Loop::end_move must follow.
  std::optional<double> idle_seconds;
  std::function<void(Schedulers&)> on_idle;  // Each time that nothing has happened for so long.
};

// The engine's thread: it moves requests into a replica's scheduler, steps to the worker, and
// events to their sinks. The methods are as in Engine, for requests that have been validated.
class Loop {
 public:
  Loop(const SchedulerOptions& options, Worker worker, LoopHooks hooks = {});
  ~Loop() { stop(); }
  Loop(const Loop&) = delete;
  Loop& operator=(const Loop&) = delete;

  std::vector<RequestId> submit(std::vector<Engine::Submission> submissions);
  void cancel(RequestId id);
  void end_loan(const LoanEnd& end);
  void end_move(int replica, const std::exception_ptr& failure);
  // Does the work on the engine's thread, while no step is in flight and no page moves, and throws
  // what it throws.
  using Work = std::function<void(Schedulers&)>;
  void run_task(Unfinished unfinished, const Work& work);
  bool has_tasks() const;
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
    std::string weight_version;
  };

  struct Arrival {
    RequestId id = 0;
    Engine::Submission submission;
  };

  struct Task {
    Unfinished unfinished;
    const Work* work;
    RequestId first_later;  // Arrivals from this one on stay in the mail until it is done.
    std::promise<void> done;
  };

  // What other threads have left for the engine's.
  struct Mail {
    std::vector<Arrival> arrivals;
    std::vector<RequestId> cancellations;
    std::vector<LoanEnd> loan_ends;
    std::vector<int> move_ends;  // Their replicas.
    std::exception_ptr move_failure;
  };

  void check_running() const;
  void run();
  bool take_mail();
  std::optional<Mail> await_mail();
  bool has_mail() const;
  void admit(Arrival& arrival, std::vector<RequestEvent>& ended);
  bool is_task_due() const;
  void do_task();
  void start_moves();
  bool is_moving() const;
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
  LoopHooks hooks_;
  std::optional<Unfinished> task_;  // Of the first task, once the requests before it are taken.
  Schedulers schedulers_;           // These four, for each replica.
  std::vector<int> later_masks_;    // Of the step after its oldest.
  std::vector<Clock::time_point> progress_;  // When it last ended a step, or got work.
  std::vector<bool> is_stuck_;               // It awaits loans, since that time.
  std::unordered_map<RequestId, Receiver> receivers_;
  std::vector<MaskWord> masks_;
  int masked_replica_ = 0;
  MaskThreads mask_threads_;  // They use its scheduler and masks_ from start_masks to finish_masks.

  // Shared. No sink is called or destroyed under the mutex.
  mutable std::mutex mutex_;
  std::condition_variable has_mail_;
  Mail mail_;
  std::deque<Task> tasks_;
  bool is_in_task_ = false;
  RequestId next_id_ = 1;
  bool stopping_ = false;
  std::optional<std::string> failure_;
  EngineStats stats_;
  std::optional<Clock::time_point> busy_since_;   // The oldest progress of a replica with work,
  std::optional<Clock::time_point> stuck_since_;  // and of one that is stuck.

  std::thread thread_;  // Last, so that it starts with everything else in place.
};

}  // namespace warploom
