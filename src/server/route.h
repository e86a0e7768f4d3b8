// What a protocol sees of HTTP.
//
// Fixed sets of threads serve all connections, so that none waits behind another's work: one moves
// bytes, request threads parse and tokenize, and reply threads turn tokens into JSON.
#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/error.h"

namespace warploom {

inline constexpr std::string_view kJsonType = "application/json";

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

HttpError to_http_error(const std::exception& error);

struct HttpRequest {
  std::string method;
  std::string path;
  std::string query;  // What follows the "?", as it was sent.
  std::vector<std::pair<std::string, std::string>> headers;  // The names are in lower case.
  std::string body;

  std::chrono::steady_clock::time_point arrival = std::chrono::steady_clock::now();
  std::optional<size_t> api_key;  // Which of the server's keys it gave.

  std::string_view header(std::string_view lower_case_name) const;   // Empty if it is absent.
  std::vector<std::string> parameters(std::string_view name) const;  // Its values in the query.
};

std::string percent_decoded(std::string_view text);

// One HTTP request and its answer: `respond`, or `begin_events`, `send_event`s and `end_events`.
// No method blocks, and any thread may call one. What is sent after the answer has ended or the
// client has left is dropped.
class Exchange {
 public:
  using Task = std::function<void()>;

  explicit Exchange(HttpRequest request) : request_(std::move(request)) {}
  virtual ~Exchange() = default;

  const HttpRequest& request() const { return request_; }

  // For the route's handler only.
  std::string take_body() { return std::exchange(request_.body, {}); }
  void replace_body(std::string body) { request_.body = std::move(body); }

  // For the head of the answer, if that has not left. Control characters become spaces.
  virtual void add_header(std::string_view name, std::string_view value) = 0;

  void respond(std::string_view json) { respond_with(200, kJsonType, json); }
  virtual void respond_with(int status, std::string_view content_type, std::string_view body) = 0;

  // Server-sent events. `data` is one line, and an empty `name` gives no "event:" line.
  virtual void begin_events() = 0;
  void send_event(std::string_view data) { send_named_event({}, data); }
  virtual void send_named_event(std::string_view name, std::string_view data) = 0;
  virtual void end_events() = 0;

  // Runs `task` on a reply thread, after those posted before it. An exception ends the answer with
  // an error in the route's shape.
  virtual void post(Task task) = 0;

  // Posts `task` if the client leaves, or has left, before the answer's end, or on such an error.
  // There is one such task, which Service::start sets. It must not own the exchange.
  virtual void on_abandoned(Task task) = 0;

  // Adds "key=value" pairs to the request's line in the log. They hold nothing that a client wrote.
  virtual void add_to_log(std::string_view /*pairs*/) {}

 private:
  HttpRequest request_;
};

// An error as a protocol tells it.
struct ErrorAnswer {
  int status = 0;  // The error's, unless the protocol has another for it.
  std::string json;
  std::string_view event_name;  // Once events have begun, the error is the last of them.
};
using ErrorShape = ErrorAnswer (*)(const HttpError& error);

// Who may call a route.
enum class Access {
  kApiKey,  // If the server has keys, only with one of them.
  kOpen,    // Anyone.
  kAdmin,   // As kApiKey, but only with --enable-admin, and never a web page. Not for GET.
};

struct Route {
  std::string method;
  std::string path;                                              // A final "*" stands for any rest.
  std::function<void(const std::shared_ptr<Exchange>&)> handle;  // May throw.
  ErrorShape error_shape = nullptr;
  bool instant = false;    // It takes microseconds, and need not wait for a request thread.
  bool generates = false;  // It calls Service::start, so a full queue refuses it before any work.
  Access access = Access::kApiKey;  // Admin routes that are not instant run one at a time.

  // Of routes with one method and path, the first whose condition holds answers, or else the one
  // without a condition.
  std::string if_body_has;  // A key of the body's JSON.
  std::string if_accepts;   // A media type that the Accept header names.
};

}  // namespace warploom
