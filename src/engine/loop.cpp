#include "engine/loop.h"

#include <exception>
#include <utility>

#include "base/error.h"
#include "base/log.h"

namespace warploom {
namespace {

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
    : scheduler_(std::move(options)), worker_(std::move(worker)), thread_([this] { run(); }) {}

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
  for (Arrival& arrival : arrivals) sinks_.emplace(arrival.id, std::move(arrival.submission.sink));
  for (Arrival& arrival : arrivals) {
    scheduler_.add(arrival.id, std::move(arrival.submission.request));
  }
  std::vector<RequestEvent> cancelled;
  for (const RequestId id : cancellations) {
    if (auto event = scheduler_.cancel(id)) cancelled.push_back({id, std::move(*event)});
  }
  if (!cancelled.empty()) deliver(cancelled);
  return true;
}

// The worker already has step N + 1 while step N is awaited, retired and delivered.
void Loop::advance() {
  while (scheduler_.steps_in_flight() < worker_.steps_in_flight) {
    const Step* step = scheduler_.plan();
    if (step == nullptr) break;
    worker_.submit(*step);
  }
  if (scheduler_.idle()) return;
  if (scheduler_.steps_in_flight() == 0) throw Error("requests wait, but no step can be planned");
  deliver(scheduler_.retire(worker_.wait()));
}

// Statistics first: whoever has seen an event sees them as they were after it.
void Loop::deliver(std::span<RequestEvent> events) {
  {
    const std::scoped_lock lock(mutex_);
    stats_ = scheduler_.stats();
    stats_.waiting += static_cast<int>(arrivals_.size());
  }
  for (auto& [id, event] : events) {
    const bool is_last = event.finish.has_value();
    const bool received = try_sink(sinks_.at(id), id, std::move(event));
    if (is_last) {
      sinks_.erase(id);
    } else if (!received) {
      cancel(id);
    }
  }
}

// Nothing can arrive any more: stopping_ or failure_ is set.
void Loop::finish_all(const Event& last) {
  std::vector<Arrival> arrivals;
  {
    const std::scoped_lock lock(mutex_);
    arrivals.swap(arrivals_);
    stats_.waiting = stats_.running = stats_.pages_in_use = 0;
  }
  for (Arrival& arrival : arrivals) sinks_.emplace(arrival.id, std::move(arrival.submission.sink));
  for (const auto& [id, sink] : sinks_) try_sink(sink, id, last);
  sinks_.clear();
}

}  // namespace warploom
