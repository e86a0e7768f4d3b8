#include "capi/event_queue.h"

#include <utility>

#include "capi/boundary.h"
#include "capi/order.h"

namespace warploom::capi {

void EventQueue::open(uint64_t id) {
  const std::scoped_lock lock(mutex_);
  boxes_.emplace(id, std::make_shared<Box>());
}

void EventQueue::forget(uint64_t id) {
  const std::scoped_lock lock(mutex_);
  if (const auto node = boxes_.extract(id)) {
    node.mapped()->drained = true;
    node.mapped()->changed.notify_all();
  }
}

void EventQueue::push(std::unique_ptr<OwnedEvent> event) {
  Events added;  // Allocated apart, so that a failure changes nothing.
  added.push_back(std::move(event));
  const std::scoped_lock lock(mutex_);
  Box& box = *boxes_.at(added.front()->request_id);
  box.ready.push_back(added.begin());
  events_.splice(events_.end(), added);
  box.changed.notify_all();
  any_changed_.notify_one();
}

void EventQueue::close(std::exception_ptr reason) {
  const std::scoped_lock lock(mutex_);
  closed_ = std::move(reason);
  for (const auto& [id, box] : boxes_) box->changed.notify_all();
  any_changed_.notify_all();
}

std::unique_ptr<OwnedEvent> EventQueue::take(uint64_t id, int64_t timeout_ms) {
  std::unique_lock lock(mutex_);
  const auto wait = [&](std::condition_variable& signal, const auto& has_news) {
    if (timeout_ms == 0) return;
    signal.wait_until(lock, from_now(timeout_ms < 0 ? INT64_MAX : timeout_ms),
                      [&] { return closed_ || has_news(); });
  };
  if (id == WARPLOOM_ANY_REQUEST) {
    wait(any_changed_, [&] { return !events_.empty(); });
    if (!events_.empty()) return pop(events_.front()->request_id);
  } else {
    const auto found = boxes_.find(id);
    const std::shared_ptr<Box> box = found != boxes_.end() ? found->second : nullptr;
    if (box) wait(box->changed, [&] { return box->drained || !box->ready.empty(); });
    if (!box || box->drained) {
      throw UnknownRequest("request {} was never submitted, or its final event has been taken", id);
    }
    if (!box->ready.empty()) return pop(id);
  }
  if (closed_) std::rethrow_exception(closed_);
  return nullptr;
}

size_t EventQueue::count(uint64_t id) const {
  const std::scoped_lock lock(mutex_);
  if (id == WARPLOOM_ANY_REQUEST) return events_.size();
  const auto found = boxes_.find(id);
  return found != boxes_.end() ? found->second->ready.size() : 0;
}

std::unique_ptr<OwnedEvent> EventQueue::pop(uint64_t id) {
  Box& box = *boxes_.at(id);
  std::unique_ptr<OwnedEvent> event = std::move(*box.ready.front());
  events_.erase(box.ready.front());
  box.ready.pop_front();
  if (event->is_final()) {
    box.drained = true;
    box.changed.notify_all();
    boxes_.erase(id);
  }
  return event;
}

}  // namespace warploom::capi
