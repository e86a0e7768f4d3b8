#include "engine/loop.h"

#include <algorithm>
#include <exception>
#include <utility>

#include "base/error.h"
#include "base/log.h"
#include "base/os.h"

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

}  // namespace

Loop::Loop(SchedulerOptions options, Worker worker)
    : mask_words_(mask_words(options.vocabulary)),
      scheduler_(std::move(options)),
      worker_(std::move(worker)),
      mask_threads_(mask_threads(),
                    [this](int index) {
                      scheduler_.fill_mask(
                          index, std::span(masks_).subspan(index * mask_words_, mask_words_));
                    }),
      stats_{scheduler_.stats(), {}},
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

void Loop::run() {
  try {
    while (take_mail()) advance();
    finish_all({.finish = FinishReason::kCancelled});
    for (int step = 0; step < scheduler_.steps_in_flight(); ++step) worker_.wait();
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
  {
    std::unique_lock lock(mutex_);
    has_mail_.wait(lock, [&] {
      return stopping_ || !scheduler_.idle() || !arrivals_.empty() || !cancellations_.empty();
    });
    if (stopping_) return false;
    arrivals.swap(arrivals_);
    cancellations.swap(cancellations_);
  }
  // All sinks first, so that each gets its final event whatever fails below.
  for (Arrival& arrival : arrivals)
    receivers_[arrival.id].sink = std::move(arrival.submission.sink);
  for (Arrival& arrival : arrivals) {
    scheduler_.add(arrival.id, std::move(arrival.submission.request));
  }
  std::vector<RequestEvent> cancelled;
  for (const RequestId id : cancellations) {
    if (auto event = scheduler_.cancel(id)) cancelled.push_back({id, std::move(*event)});
  }
  if (!cancelled.empty()) publish_stats();
  deliver(cancelled);
  return true;
}

// The worker already has step N + 1 while step N is awaited, retired and delivered. A step's masks
// are filled as soon as the one before has retired, while its own forward pass runs.
void Loop::advance() {
  int later_masks = 0;  // Of step N + 1.
  while (scheduler_.steps_in_flight() < worker_.steps_in_flight) {
    const Step* step = scheduler_.plan();
    if (step == nullptr) break;
    for (const RequestId id : scheduler_.started()) receivers_.at(id).scheduled = Clock::now();
    const bool is_oldest = scheduler_.steps_in_flight() == 1;
    start_masks(is_oldest ? step->masks : 0);
    worker_.submit(*step);
    finish_masks();
    if (!is_oldest) later_masks = step->masks;
  }
  if (scheduler_.idle()) return;
  if (scheduler_.steps_in_flight() == 0) throw Error("requests wait, but no step can be planned");
  const std::span<RequestEvent> events = scheduler_.retire(worker_.wait());
  publish_stats();
  start_masks(later_masks);
  deliver(events);
  finish_masks();
}

void Loop::start_masks(int count) {
  masks_.resize(count * mask_words_);
  if (count > 0) mask_threads_.start(count);
}

void Loop::finish_masks() {
  if (masks_.empty()) return;
  mask_threads_.finish();
  worker_.sample_masked(masks_);
}

// Before events are delivered: whoever has seen one sees the statistics as they were after it.
void Loop::publish_stats() {
  const EngineStats stats{scheduler_.stats(), worker_.expert_load()};
  const std::scoped_lock lock(mutex_);
  stats_ = stats;
  stats_.waiting += static_cast<int>(arrivals_.size());
  busy_since_.reset();
  if (!scheduler_.idle() || !arrivals_.empty()) busy_since_ = Clock::now();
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
