#include "engine/loop.h"

#include <algorithm>
#include <exception>
#include <utility>

#include "base/error.h"
#include "base/log.h"
#include "base/os.h"
#include "base/reason.h"
#include "scheduler/replicas.h"

namespace warploom {
namespace {

int mask_threads() { return std::clamp(usable_cores() / 2, 1, 8); }

// A sink's fault must not stop the other requests.
bool try_sink(const EventSink& sink, RequestId id, Event event) {
  try {
    sink(std::move(event));
    return true;
  } catch (const std::exception& error) {
    log(LogLevel::kWarning, "request {} ends, as its receiver failed: {}", id, error.what());
    return false;
  }
}

Schedulers make_schedulers(SchedulerOptions options, int count) {
  Schedulers schedulers;
  for (; options.replica < count; ++options.replica) schedulers.emplace_back(options);
  return schedulers;
}

}  // namespace

Loop::Loop(const SchedulerOptions& options, Worker worker, LoopHooks hooks)
    : mask_words_(mask_words(options.vocabulary)),
      worker_(std::move(worker)),
      hooks_(std::move(hooks)),
      schedulers_(make_schedulers(options, worker_.replicas)),
      later_masks_(worker_.replicas),
      progress_(worker_.replicas),
      is_stuck_(worker_.replicas),
      mask_threads_(mask_threads(),
                    [this](int index) { schedulers_[masked_replica_].fill_mask(index, masks_); }),
      stats_{summed_stats(schedulers_), {}},
      thread_([this] { run(); }) {}

void Loop::stop() {
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
  }
  has_mail_.notify_one();
  if (thread_.joinable()) thread_.join();
}

std::vector<RequestId> Loop::submit(std::vector<Engine::Submission> submissions) {
  std::vector<RequestId> ids;
  ids.reserve(submissions.size());
  const std::scoped_lock lock(mutex_);
  check_running();
  for (Engine::Submission& submission : submissions) {
    ids.push_back(next_id_++);
    mail_.arrivals.push_back({ids.back(), std::move(submission)});
  }
  stats_.waiting += static_cast<int>(ids.size());
  if (!busy_since_ && !ids.empty()) busy_since_ = Clock::now();
  has_mail_.notify_one();
  return ids;
}

void Loop::cancel(RequestId id) {
  const std::scoped_lock lock(mutex_);
  if (failure_) return;
  mail_.cancellations.push_back(id);
  has_mail_.notify_one();
}

void Loop::end_loan(const LoanEnd& end) {
  const std::scoped_lock lock(mutex_);
  if (failure_) return;
  mail_.loan_ends.push_back(end);
  has_mail_.notify_one();
}

void Loop::end_move(int replica, const std::exception_ptr& failure) {
  const std::scoped_lock lock(mutex_);
  mail_.move_ends.push_back(replica);
  if (failure) mail_.move_failure = failure;
  has_mail_.notify_one();
}

void Loop::run_task(Unfinished unfinished, const Work& work) {
  std::future<void> done;
  {
    const std::scoped_lock lock(mutex_);
    check_running();
    if (std::this_thread::get_id() == thread_.get_id()) {
      throw InputError("that would wait for the engine on its own thread; call it from another");
    }
    done = tasks_.emplace_back(Task{unfinished, &work, next_id_, {}}).done.get_future();
    has_mail_.notify_one();
  }
  done.get();
}

bool Loop::has_tasks() const {
  const std::scoped_lock lock(mutex_);
  return !tasks_.empty();
}

// Under the mutex.
void Loop::check_running() const {
  if (failure_) throw Error("the engine has stopped: {}", *failure_);
  if (stopping_) throw Error("the engine is shutting down");
}

EngineStats Loop::stats() const {
  const std::scoped_lock lock(mutex_);
  return stats_;
}

std::optional<std::string> Loop::failure() const {
  const std::scoped_lock lock(mutex_);
  return failure_;
}

std::chrono::steady_clock::duration Loop::stalled_for() const {
  const std::scoped_lock lock(mutex_);
  return busy_since_ && !is_in_task_ ? Clock::now() - *busy_since_ : Clock::duration::zero();
}

std::chrono::steady_clock::duration Loop::stuck_for() const {
  const std::scoped_lock lock(mutex_);
  return stuck_since_ ? Clock::now() - *stuck_since_ : Clock::duration::zero();
}

void Loop::run() {
  try {
    while (take_mail()) advance();
    for (const auto& [id, receiver] : receivers_) schedulers_[receiver.replica].cancel(id);
    finish_all({.finish = FinishReason::kCancelled});
    while (has_steps_in_flight()) retire_step();
  } catch (const std::exception& error) {
    log(LogLevel::kError, "the engine has stopped: {}", reason_of(error));
    {
      const std::scoped_lock lock(mutex_);
      failure_ = reason_of(error);
    }
    finish_all({.finish = FinishReason::kError, .error = reason_of(error)});
  }
}

// Returns false when the engine is to stop.
bool Loop::take_mail() {
  std::optional<Mail> mail = await_mail();
  if (!mail) return false;
  // All sinks first, so that each gets its final event whatever fails below.
  for (Arrival& arrival : mail->arrivals)
    receivers_[arrival.id].sink = std::move(arrival.submission.sink);
  if (mail->move_failure) std::rethrow_exception(mail->move_failure);

  std::vector<RequestEvent> ended;
  for (Arrival& arrival : mail->arrivals) {
    if (task_ && std::erase(mail->cancellations, arrival.id) > 0) {
      ended.push_back({arrival.id, {.finish = FinishReason::kCancelled}});
    } else {
      admit(arrival, ended);
    }
  }
  for (const auto [replica, id, written_pages] : mail->loan_ends) {
    set_stuck(replica, false);
    schedulers_[replica].end_loan(id, written_pages);
  }
  for (const int replica : mail->move_ends) {
    set_stuck(replica, false);
    schedulers_[replica].end_move();
  }
  if (task_ == Unfinished::kCancel) {
    for (const auto& entry : receivers_) mail->cancellations.push_back(entry.first);
  }
  for (const RequestId id : mail->cancellations) {
    const auto found = receivers_.find(id);
    if (found == receivers_.end()) continue;
    if (auto event = schedulers_[found->second.replica].cancel(id)) {
      ended.push_back({id, std::move(*event)});
    }
  }
  if (!ended.empty() || !mail->loan_ends.empty() || !mail->move_ends.empty()) publish_stats();
  deliver(ended);
  return true;
}

// Sleeps while there is nothing to do. Nothing when the engine is to stop.
std::optional<Loop::Mail> Loop::await_mail() {
  std::unique_lock lock(mutex_);
  const auto has_news = [&] { return stopping_ || has_mail() || has_work() || is_task_due(); };
  if (hooks_.idle_seconds && !is_moving() &&
      !has_mail_.wait_for(lock, std::chrono::duration<double>(*hooks_.idle_seconds), has_news)) {
    lock.unlock();
    hooks_.on_idle(schedulers_);
    lock.lock();
  }
  has_mail_.wait(lock, has_news);
  if (stopping_) return std::nullopt;

  Mail mail = std::exchange(mail_, {});
  if (tasks_.empty()) return mail;
  task_ = tasks_.front().unfinished;
  const auto held = std::ranges::stable_partition(mail.arrivals, [&](const Arrival& arrival) {
    return arrival.id < tasks_.front().first_later ||
           std::ranges::count(mail.cancellations, arrival.id) > 0;
  });
  std::ranges::move(held, std::back_inserter(mail_.arrivals));
  mail.arrivals.erase(held.begin(), held.end());
  return mail;
}

// Under the mutex.
bool Loop::has_mail() const {
  return (tasks_.empty() ? !mail_.arrivals.empty() : !task_) || !mail_.cancellations.empty() ||
         !mail_.loan_ends.empty() || !mail_.move_ends.empty();
}

void Loop::admit(Arrival& arrival, std::vector<RequestEvent>& ended) {
  Request& request = arrival.submission.request;
  Receiver& receiver = receivers_.at(arrival.id);
  const auto refuse = [&](const Error& error, bool for_now) {
    ended.push_back({arrival.id,
                     {.finish = FinishReason::kError,
                      .error = error.what(),
                      .request_at_fault = !for_now,
                      .unavailable = for_now}});
  };
  try {
    receiver.weight_version = hooks_.admit(request);
  } catch (const UnavailableError& error) {
    return refuse(error, true);
  } catch (const InputError& error) {
    return refuse(error, false);
  }
  const int replica = receiver.replica = choose_replica(schedulers_, request);
  if (schedulers_[replica].idle()) progress_[replica] = Clock::now();
  schedulers_[replica].add(arrival.id, std::move(request));
}

bool Loop::is_task_due() const {
  if (!task_ || has_steps_in_flight() || is_moving()) return false;
  return task_ == Unfinished::kGoOn || std::ranges::all_of(schedulers_, &Scheduler::idle);
}

void Loop::do_task() {
  std::unique_lock lock(mutex_);
  Task& task = tasks_.front();
  is_in_task_ = true;
  lock.unlock();
  std::exception_ptr failure;
  try {
    (*task.work)(schedulers_);
  } catch (const std::exception&) {
    failure = std::current_exception();
  }
  std::ranges::fill(progress_, Clock::now());
  publish_stats();
  lock.lock();
  is_in_task_ = false;
  task_.reset();
  failure ? task.done.set_exception(failure) : task.done.set_value();
  tasks_.pop_front();
}

void Loop::start_moves() {
  for (Scheduler& scheduler : schedulers_) {
    while (auto move = scheduler.next_move()) hooks_.start_move(std::move(*move));
  }
}

bool Loop::is_moving() const { return std::ranges::any_of(schedulers_, &Scheduler::is_moving); }

bool Loop::has_work() const {
  if (task_ == Unfinished::kGoOn) return has_steps_in_flight();
  for (int replica = 0; replica < worker_.replicas; ++replica) {
    if (!schedulers_[replica].idle() && !is_stuck_[replica]) return true;
  }
  return has_steps_in_flight();
}

void Loop::set_stuck(int replica, bool is_stuck) {
  if (is_stuck_[replica] == is_stuck) return;
  is_stuck_[replica] = is_stuck;
  progress_[replica] = Clock::now();
  publish_stats();
}

bool Loop::has_steps_in_flight() const {
  return std::ranges::any_of(schedulers_, [](const auto& it) { return it.steps_in_flight() > 0; });
}

// The worker already has step N + 1 while step N is awaited, retired and delivered.
void Loop::advance() {
  while (task_ != Unfinished::kGoOn && submit_steps()) {
  }
  start_moves();
  if (is_task_due()) return do_task();
  if (!has_work()) return publish_stats();
  if (!has_steps_in_flight()) throw Error("requests wait, but no step can be planned");
  retire_step();
  start_moves();
}

// One for each replica that has room and work. Returns whether there was any.
bool Loop::submit_steps() {
  const auto has_room = [&](const Scheduler& scheduler) {
    return scheduler.steps_in_flight() < worker_.steps_in_flight;
  };
  if (worker_.in_lockstep && !std::ranges::all_of(schedulers_, has_room)) return false;
  std::vector<Step*> steps(worker_.replicas);
  int32_t most_rows = 0;
  for (int replica = 0; replica < worker_.replicas; ++replica) {
    Scheduler& scheduler = schedulers_[replica];
    if (!has_room(scheduler)) continue;
    const Step* step = steps[replica] = scheduler.plan();
    set_stuck(replica, step == nullptr && scheduler.awaits_loans());
    if (step != nullptr) most_rows = std::max(most_rows, static_cast<int32_t>(step->tokens.size()));
  }
  if (std::ranges::count(steps, nullptr) == worker_.replicas) return false;
  for (int replica = 0; Step* step : steps) {
    if (worker_.in_lockstep) {
      if (schedulers_[replica].idle()) progress_[replica] = Clock::now();
      if (step == nullptr) step = &schedulers_[replica].plan_nothing();
      step->peer_rows = most_rows;
    }
    if (step != nullptr) submit_step(replica, *step);
    ++replica;
  }
  return true;
}

// A step's masks are filled as soon as the tokens before them are known, while its forward pass
// runs.
void Loop::submit_step(int replica, const Step& step) {
  const Scheduler& scheduler = schedulers_[replica];
  for (const RequestId id : scheduler.started()) receivers_.at(id).scheduled = Clock::now();
  if (!scheduler.knows_last_tokens()) later_masks_[replica] = step.masks;
  start_masks(replica, scheduler.knows_last_tokens() ? step.masks : 0);
  worker_.submit(replica, step);
  finish_masks();
}

void Loop::retire_step() {
  const auto [replica, samples] = worker_.wait();
  const std::span<RequestEvent> events = schedulers_[replica].retire(samples);
  progress_[replica] = Clock::now();
  publish_stats();
  start_masks(replica, std::exchange(later_masks_[replica], 0));
  deliver(events);
  finish_masks();
}

void Loop::start_masks(int replica, int count) {
  masked_replica_ = replica;
  masks_.resize(count * mask_words_);
  if (count > 0) mask_threads_.start(count);
}

void Loop::finish_masks() {
  if (masks_.empty()) return;
  mask_threads_.finish();
  worker_.sample_masked(masked_replica_, masks_);
}

// Before events are delivered: whoever has seen one sees the statistics as they were after it.
void Loop::publish_stats() {
  const EngineStats stats{summed_stats(schedulers_), worker_.expert_load()};
  const std::scoped_lock lock(mutex_);
  stats_ = stats;
  stats_.waiting += static_cast<int>(mail_.arrivals.size());
  busy_since_.reset();
  stuck_since_.reset();
  if (!mail_.arrivals.empty()) busy_since_ = Clock::now();
  for (int replica = 0; replica < worker_.replicas; ++replica) {
    if (schedulers_[replica].idle()) continue;
    auto& since = is_stuck_[replica] ? stuck_since_ : busy_since_;
    since = std::min(progress_[replica], since.value_or(progress_[replica]));
  }
}

void Loop::deliver(std::span<RequestEvent> events) {
  for (auto& [id, event] : events) {
    const bool is_last = event.finish.has_value();
    const Receiver& receiver = receivers_.at(id);
    event.scheduled = receiver.scheduled;
    event.weight_version = receiver.weight_version;
    const bool received = try_sink(receiver.sink, id, std::move(event));
    if (is_last) {
      receivers_.erase(id);
    } else if (!received) {
      cancel(id);
    }
  }
}

// Nothing can arrive any more: stopping_ or failure_ is set.
void Loop::finish_all(Event last) {
  std::vector<Arrival> arrivals;
  {
    const std::scoped_lock lock(mutex_);
    arrivals.swap(mail_.arrivals);
    for (Task& task : std::exchange(tasks_, {})) {
      task.done.set_exception(std::make_exception_ptr(
          Error("the engine has stopped: {}", failure_.value_or("it was shut down"))));
    }
    stats_.waiting = stats_.running = stats_.pages_in_use = 0;
    busy_since_.reset();
  }
  for (Arrival& arrival : arrivals)
    receivers_[arrival.id].sink = std::move(arrival.submission.sink);
  for (const auto& [id, receiver] : receivers_) {
    last.scheduled = receiver.scheduled;
    last.weight_version = receiver.weight_version;
    try_sink(receiver.sink, id, last);
  }
  receivers_.clear();
}

}  // namespace warploom
