#include "engine/loop.h"

#include <algorithm>
#include <exception>
#include <utility>

#include "base/error.h"
#include "base/log.h"
#include "base/os.h"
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

std::deque<Scheduler> make_schedulers(SchedulerOptions options, int count) {
  std::deque<Scheduler> schedulers;
  for (; options.replica < count; ++options.replica) schedulers.emplace_back(options);
  return schedulers;
}

}  // namespace

Loop::Loop(const SchedulerOptions& options, Worker worker)
    : mask_words_(mask_words(options.vocabulary)),
      worker_(std::move(worker)),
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
  if (failure_) throw Error("the engine has stopped: {}", *failure_);
  if (stopping_) throw Error("the engine is shutting down");
  for (Engine::Submission& submission : submissions) {
    ids.push_back(next_id_++);
    arrivals_.push_back({ids.back(), std::move(submission)});
  }
  stats_.waiting += static_cast<int>(ids.size());
  if (!busy_since_ && !ids.empty()) busy_since_ = Clock::now();
  has_mail_.notify_one();
  return ids;
}

void Loop::cancel(RequestId id) {
  const std::scoped_lock lock(mutex_);
  if (failure_) return;
  cancellations_.push_back(id);
  has_mail_.notify_one();
}

void Loop::end_loan(const LoanEnd& end) {
  const std::scoped_lock lock(mutex_);
  if (failure_) return;
  loan_ends_.push_back(end);
  has_mail_.notify_one();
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
  return busy_since_ ? Clock::now() - *busy_since_ : Clock::duration::zero();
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
    log(LogLevel::kError, "the engine has stopped: {}", error.what());
    {
      const std::scoped_lock lock(mutex_);
      failure_ = error.what();
    }
    finish_all({.finish = FinishReason::kError, .error = error.what()});
  }
}

// Sleeps while there is nothing to do. Returns false when the engine is to stop.
bool Loop::take_mail() {
  std::vector<Arrival> arrivals;
  std::vector<RequestId> cancellations;
  std::vector<LoanEnd> loan_ends;
  {
    std::unique_lock lock(mutex_);
    has_mail_.wait(lock, [&] {
      return stopping_ || has_work() || !arrivals_.empty() || !cancellations_.empty() ||
             !loan_ends_.empty();
    });
    if (stopping_) return false;
    arrivals.swap(arrivals_);
    cancellations.swap(cancellations_);
    loan_ends.swap(loan_ends_);
  }
  // All sinks first, so that each gets its final event whatever fails below.
  for (Arrival& arrival : arrivals)
    receivers_[arrival.id].sink = std::move(arrival.submission.sink);
  for (Arrival& arrival : arrivals) {
    Request& request = arrival.submission.request;
    const int replica = receivers_[arrival.id].replica = choose_replica(schedulers_, request);
    if (schedulers_[replica].idle()) progress_[replica] = Clock::now();
    schedulers_[replica].add(arrival.id, std::move(request));
  }
  for (const auto [replica, id, written_pages] : loan_ends) {
    set_stuck(replica, false);
    schedulers_[replica].end_loan(id, written_pages);
  }
  std::vector<RequestEvent> cancelled;
  for (const RequestId id : cancellations) {
    const auto found = receivers_.find(id);
    if (found == receivers_.end()) continue;
    if (auto event = schedulers_[found->second.replica].cancel(id)) {
      cancelled.push_back({id, std::move(*event)});
    }
  }
  if (!cancelled.empty() || !loan_ends.empty()) publish_stats();
  deliver(cancelled);
  return true;
}

bool Loop::has_work() const {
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
  while (submit_steps()) {
  }
  if (!has_work()) return publish_stats();
  if (!has_steps_in_flight()) throw Error("requests wait, but no step can be planned");
  retire_step();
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
  stats_.waiting += static_cast<int>(arrivals_.size());
  busy_since_.reset();
  stuck_since_.reset();
  if (!arrivals_.empty()) busy_since_ = Clock::now();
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
    arrivals.swap(arrivals_);
    stats_.waiting = stats_.running = stats_.pages_in_use = 0;
    busy_since_.reset();
  }
  for (Arrival& arrival : arrivals)
    receivers_[arrival.id].sink = std::move(arrival.submission.sink);
  for (const auto& [id, receiver] : receivers_) {
    last.scheduled = receiver.scheduled;
    try_sink(receiver.sink, id, last);
  }
  receivers_.clear();
}

}  // namespace warploom
