#pragma once

#include <condition_variable>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <thread>
#include <utility>
#include <vector>

#include "capi/event_queue.h"
#include "capi/order.h"

namespace warploom::capi {

// A model, and a thread that turns its replies into events and watches their deadlines. Any thread
// may call any method. Callbacks run with no lock of this held, so they may call it too.
class Dispatcher {
 public:
  using Notify = std::function<void(uint64_t id)>;

  Dispatcher(const EngineOptions& options, Notify notify);
  ~Dispatcher() { shutdown(); }
  Dispatcher(const Dispatcher&) = delete;
  Dispatcher& operator=(const Dispatcher&) = delete;

  TextEngine& model() { return model_; }
  EventQueue& events() { return events_; }

  // Returns the first order's id, and the others follow it. If it throws, none has an event.
  uint64_t submit(std::vector<Order> orders);
  void cancel(uint64_t id);
  void shutdown();

 private:
  // A request, until its final event is made.
  struct Flight {
    Order order;
    std::shared_ptr<Replies> replies;
    ReplyPiece unsent;
    bool cancelled = false;
    bool past_deadline = false;
  };
  struct Task {
    uint64_t id = 0;
    std::function<void()> run;  // Empty only wakes the thread.
  };
  struct Delivery {
    std::unique_ptr<OwnedEvent> event;
    std::shared_ptr<CallerMask> mask;  // To revoke first.
  };

  void post(Task task);
  void run();
  std::vector<Task> take_tasks(std::optional<Clock::time_point> until);
  void dispatch();
  void abandon(uint64_t first_id, std::unique_lock<std::mutex>& lock);

  // These need `mutex_`.
  void start(uint64_t id, Flight& flight);
  void run_task(const Task& task);
  void receive(uint64_t id, ReplyPiece piece);
  void emit(uint64_t id, Flight& flight, warploom_error* error);
  void cancel_overdue();

  // The engine's thread takes only this lock, so it never waits for text to be made.
  std::mutex task_mutex_;
  std::condition_variable has_tasks_;
  std::vector<Task> tasks_;
  bool woken_ = false;
  bool takes_tasks_ = true;

  TextEngine model_;  // Posts tasks until it is destroyed.
  EventQueue events_;
  Notify notify_;

  std::mutex mutex_;  // Also of every call to a Replies.
  std::map<uint64_t, Flight> flights_;
  std::set<std::pair<Clock::time_point, uint64_t>> deadlines_;
  std::vector<Delivery> outbox_;
  uint64_t next_id_ = 1;
  bool closing_ = false;

  std::mutex join_mutex_;
  std::thread thread_;
};

}  // namespace warploom::capi
