// What a protocol sees of HTTP.
//
// Three fixed sets of threads serve all connections, so that none waits behind another's work: one
// moves bytes, request threads parse and tokenize, and reply threads turn tokens into JSON.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <utility>

#include "base/error.h"

namespace warploom {

// A refusal with a status of its own. Of other exceptions, an InputError is a 400 and the rest 500.
class HttpError : public FieldError {
 public:
  template <typename... Args>
  HttpError(int status, std::string field, fmt::format_string<Args...> format, Args&&... args)
      : FieldError(std::move(field), format, std::forward<Args>(args)...), status_(status) {}

  int status() const { return status_; }

 private:
  int status_;
};

// One HTTP request and its answer: `respond`, or `begin_events`, `send_event`s and `end_events`.
// No method blocks. What is sent after the answer has ended or the client has left is dropped.
class Exchange {
 public:
  using Task = std::function<void()>;

  virtual ~Exchange() = default;

  virtual std::string take_body() = 0;

  virtual void respond(std::string json) = 0;

  // Server-sent events. `data` is one line.
  virtual void begin_events() = 0;
  virtual void send_event(std::string_view data) = 0;
  virtual void end_events() = 0;

  // Runs `task` on a reply thread, after those posted before it. An exception ends the answer with
  // an error in the route's shape. Any thread may call this.
  virtual void post(Task task) = 0;

  // Posts `task` if the client leaves, or has left, before the answer's end, or on such an error.
  // It must not own the exchange.
  virtual void on_abandoned(Task task) = 0;
};

// A protocol's JSON for an error.
using ErrorShape = std::string (*)(const HttpError& error);

struct Route {
  std::string method;
  std::string path;
  std::function<void(const std::shared_ptr<Exchange>&)> handle;  // May throw.
  ErrorShape error_shape = nullptr;
  bool instant = false;  // It takes microseconds, and need not wait for a request thread.
};

}  // namespace warploom
