#pragma once

#include <condition_variable>
#include <cstdint>
#include <exception>
#include <list>
#include <memory>
#include <mutex>
#include <unordered_map>

#include "capi/event.h"

namespace warploom::capi {

// The events that no caller has taken yet. Any thread may call any method, and `id` may be
// WARPLOOM_ANY_REQUEST when taking or counting.
class EventQueue {
 public:
  void open(uint64_t id);    // It is known until its final event is taken.
  void forget(uint64_t id);  // One that has had no event.
  void push(std::unique_ptr<OwnedEvent> event);
  // No more will come: whoever would have to wait gets `reason` thrown.
  void close(std::exception_ptr reason);

  // Null after the timeout, which is unlimited if negative. Throws UnknownRequest.
  std::unique_ptr<OwnedEvent> take(uint64_t id, int64_t timeout_ms);
  size_t count(uint64_t id) const;

 private:
  using Events = std::list<std::unique_ptr<OwnedEvent>>;

  // Each request has a signal of its own, so that a step wakes each waiter once.
  struct Box {
    std::list<Events::iterator> ready;
    std::condition_variable changed;
    bool drained = false;
  };

  std::unique_ptr<OwnedEvent> pop(uint64_t id);

  mutable std::mutex mutex_;
  std::condition_variable any_changed_;
  Events events_;  // Oldest first.
  std::unordered_map<uint64_t, std::shared_ptr<Box>> boxes_;
  std::exception_ptr closed_;
};

}  // namespace warploom::capi
