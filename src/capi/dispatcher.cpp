#include "capi/dispatcher.h"

#include <algorithm>
#include <numeric>

#include "capi/boundary.h"

namespace warploom::capi {

Dispatcher::Dispatcher(const EngineOptions& options, Notify notify)
    : model_(options), notify_(std::move(notify)), thread_([this] { run(); }) {}

uint64_t Dispatcher::submit(std::vector<Order> orders) {
  // An idle engine starts the first at once, so that must be the most urgent.
  std::vector<size_t> turns(orders.size());
  std::iota(turns.begin(), turns.end(), 0);
  std::ranges::stable_sort(turns, {}, [&](size_t i) { return orders[i].request.priority; });

  std::unique_lock lock(mutex_);
  if (closing_) throw ShutDown();
  const uint64_t first_id = std::exchange(next_id_, next_id_ + orders.size());
  try {
    for (const size_t i : turns) {
      const uint64_t id = first_id + i;
      start(id, flights_.emplace(id, Flight{std::move(orders[i])}).first->second);
    }
  } catch (...) {
    abandon(first_id, lock);
    throw;
  }
  return first_id;
}

void Dispatcher::start(uint64_t id, Flight& flight) {
  const CallerMask::Muted muted;  // A callback that cancels would wait for mutex_.
  events_.open(id);
  flight.replies = Replies::start(
      model_, {flight.order.request}, flight.order.reply,
      [this, id](std::function<void()> task) { post({id, std::move(task)}); },
      [this, id](const Replies&, size_t, ReplyPiece piece) { receive(id, std::move(piece)); });
  if (!flight.order.deadline) return;
  deadlines_.emplace(*flight.order.deadline, id);
  post({});
}

// Drops the requests from `first_id` on without an event, and unlocks.
void Dispatcher::abandon(uint64_t first_id, std::unique_lock<std::mutex>& lock) {
  std::map<uint64_t, Flight> dropped;
  for (auto next = flights_.lower_bound(first_id); next != flights_.end();) {
    const uint64_t id = next->first;
    const Flight& flight = dropped.insert(flights_.extract(next++)).position->second;
    if (flight.order.deadline) deadlines_.erase({*flight.order.deadline, id});
    events_.forget(id);
    if (flight.replies) warploom_error_free(guard([&] { flight.replies->cancel(); }));
  }
  lock.unlock();
  for (const auto& [id, flight] : dropped) {
    if (flight.order.mask) flight.order.mask->revoke();
  }
}

void Dispatcher::cancel(uint64_t id) {
  const std::scoped_lock lock(mutex_);
  const auto found = flights_.find(id);
  if (found == flights_.end()) return;
  found->second.replies->cancel();
  found->second.cancelled = true;
}

void Dispatcher::shutdown() {
  {
    const std::scoped_lock lock(mutex_, task_mutex_);
    closing_ = woken_ = true;
  }
  has_tasks_.notify_one();
  const std::scoped_lock lock(join_mutex_);
  if (thread_.joinable()) thread_.join();
}

void Dispatcher::post(Task task) {
  const std::scoped_lock lock(task_mutex_);
  if (!takes_tasks_) return;
  if (task.run) tasks_.push_back(std::move(task));
  woken_ = true;
  has_tasks_.notify_one();
}

std::vector<Dispatcher::Task> Dispatcher::take_tasks(std::optional<Clock::time_point> until) {
  std::unique_lock lock(task_mutex_);
  has_tasks_.wait_until(lock, until.value_or(from_now(INT64_MAX)), [&] { return woken_; });
  woken_ = false;
  return std::exchange(tasks_, {});
}

void Dispatcher::run() {
  try {
    dispatch();
    events_.close(std::make_exception_ptr(ShutDown()));
  } catch (...) {  // Not even a final event could be made.
    std::unique_lock lock(mutex_);
    closing_ = true;
    abandon(0, lock);
    events_.close(std::current_exception());
  }
  const std::scoped_lock lock(task_mutex_);
  takes_tasks_ = false;
  tasks_.clear();  // They hold replies, which must not outlive the model.
}

void Dispatcher::dispatch() {
  std::optional<Clock::time_point> next_deadline;
  for (bool done = false; !done;) {
    const std::vector<Task> tasks = take_tasks(next_deadline);
    std::unique_lock lock(mutex_);
    for (const Task& task : tasks) run_task(task);
    cancel_overdue();
    next_deadline.reset();
    if (!deadlines_.empty()) next_deadline = deadlines_.begin()->first;
    done = closing_ && flights_.empty();
    std::vector<Delivery> deliveries = std::exchange(outbox_, {});
    lock.unlock();

    for (auto& [event, mask] : deliveries) {
      if (mask) mask->revoke();
      const uint64_t id = event->request_id;
      events_.push(std::move(event));
      if (notify_) notify_(id);
    }
  }
}

void Dispatcher::run_task(const Task& task) {
  if (!flights_.contains(task.id)) return;
  try {
    task.run();
  } catch (...) {
    const auto found = flights_.find(task.id);
    if (found == flights_.end()) throw;
    found->second.replies->cancel();
    emit(task.id, found->second, current_error());
  }
}

void Dispatcher::receive(uint64_t id, ReplyPiece piece) {
  Flight& flight = flights_.at(id);
  flight.unsent.append(std::move(piece));
  if (flight.order.stream || flight.unsent.finish) emit(id, flight, nullptr);
}

// Takes over `error`, which ends the request.
void Dispatcher::emit(uint64_t id, Flight& flight, warploom_error* error) {
  Order& order = flight.order;
  auto event =
      std::make_unique<OwnedEvent>(EventContent{.id = id,
                                                .user_data = order.user_data,
                                                .piece = std::exchange(flight.unsent, {}),
                                                .prompt = std::exchange(order.request.prompt, {}),
                                                .usage = flight.replies->usage(),
                                                .scores = order.scores,
                                                .past_deadline = flight.past_deadline,
                                                .error = OwnedError(error)});
  const bool is_final = event->is_final();
  outbox_.push_back({std::move(event), is_final ? order.mask : nullptr});
  if (!is_final) return;
  if (order.deadline) deadlines_.erase({*order.deadline, id});
  flights_.erase(id);
}

// After a shutdown every request is overdue, though not past its deadline.
void Dispatcher::cancel_overdue() {
  const auto stop = [](Flight& flight, bool past_deadline) {
    if (std::exchange(flight.cancelled, true)) return;
    flight.past_deadline = past_deadline;
    flight.replies->cancel();
  };
  while (!deadlines_.empty() && deadlines_.begin()->first <= Clock::now()) {
    stop(flights_.at(deadlines_.begin()->second), true);
    deadlines_.erase(deadlines_.begin());
  }
  if (!closing_) return;
  for (auto& [id, flight] : flights_) stop(flight, false);
}

}  // namespace warploom::capi
