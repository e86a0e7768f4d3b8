#include "server/http_exchange.h"

#include <algorithm>
#include <cctype>
#include <iterator>

#include "base/log.h"
#include "base/random_id.h"
#include "server/metrics.h"
#include "server/service.h"

namespace warploom {
namespace {

constexpr size_t kMaxLoggedBytes = 200;

// A client's text as one value of a log line.
std::string as_word(std::string_view text) {
  std::string word(text.empty() ? "-" : text.substr(0, kMaxLoggedBytes));
  std::ranges::replace_if(
      word,
      [](unsigned char c) { return std::isgraph(c) == 0 || c == '"' || c == '=' || c == '\\'; },
      '?');
  return word;
}

std::string id_of(const HttpRequest& request) {
  const std::string_view given = request.header("x-request-id");
  return given.empty() ? random_id("", 16) : as_word(given);
}

}  // namespace

HttpExchange::HttpExchange(HttpRequest request, Framing framing, std::unique_ptr<Channel> channel,
                           Service& service, const Route& route)
    : Exchange(std::move(request)),
      channel_(std::move(channel)),
      service_(service),
      id_(id_of(this->request())),
      route_(&route),
      framing_(framing),
      headers_(fmt::format("X-Request-Id: {}\r\n", id_)) {}

HttpExchange::~HttpExchange() {
  if (!ended_) {  // A route's fault, which must not leave the client waiting.
    status_ = 500;
    channel_->send({}, Channel::Then::kClose);
  }
  if (route_->generates && request().method == route_->method) service_.count_call(status_);
  // Probes and the page ask every second.
  if (request().method == "GET" && status_ == 200) return;
  const std::chrono::duration<double, std::milli> time =
      std::chrono::steady_clock::now() - request().arrival;
  std::string line =
      fmt::format("request id={} method={} path={} status={} ms={:.1f}", id_,
                  as_word(request().method), as_word(request().path), status_, time.count());
  if (const auto key = request().api_key) line += fmt::format(" api_key={}", *key + 1);
  channel_->post(Threads::kLog, [line = line + log_pairs_] { write_log(LogLevel::kInfo, line); });
}

void HttpExchange::add_header(std::string_view name, std::string_view value) {
  std::string field = fmt::format("{}: {}", name, value);
  std::ranges::replace_if(field, [](unsigned char c) { return std::iscntrl(c) != 0; }, ' ');
  const std::scoped_lock lock(mutex_);
  headers_ += field + "\r\n";
}

void HttpExchange::respond_with(int status, std::string_view content_type, std::string_view body) {
  const std::scoped_lock lock(mutex_);
  if (!ended_) send_whole(status, content_type, body);
}

void HttpExchange::begin_events() {
  const std::scoped_lock lock(mutex_);
  if (ended_) return;
  streaming_ = true;
  framing_.keep_alive = framing_.keep_alive && framing_.chunks;
  send_head(200, fmt::format("Content-Type: text/event-stream; charset=utf-8\r\n"
                             "Cache-Control: no-cache\r\nX-Accel-Buffering: no\r\n{}",
                             framing_.chunks ? "Transfer-Encoding: chunked\r\n" : ""));
}

void HttpExchange::send_named_event(std::string_view name, std::string_view data) {
  const std::scoped_lock lock(mutex_);
  if (!ended_) send_chunk(name, data);
}

void HttpExchange::end_events() {
  const std::scoped_lock lock(mutex_);
  if (!ended_) send_last(framing_.chunks ? "0\r\n\r\n" : "");
}

void HttpExchange::on_abandoned(Task task) {
  const std::scoped_lock lock(mutex_);
  if (abandoned_) return post(std::move(task));
  on_abandoned_ = std::move(task);
}

void HttpExchange::add_to_log(std::string_view pairs) {
  const std::scoped_lock lock(mutex_);
  log_pairs_ += fmt::format(" {}", pairs);
}

void HttpExchange::post_to(Threads threads, Task task) {
  channel_->post(threads,
                 [self = shared_from_this(), task = std::move(task)] { self->guard(task); });
}

void HttpExchange::guard(const Task& task) {
  try {
    task();
  } catch (const std::exception& thrown) {
    fail(to_http_error(thrown));
  }
}

void HttpExchange::fail(const HttpError& error) {
  const std::scoped_lock lock(mutex_);
  if (ended_) return;
  const ErrorAnswer answer = route_->error_shape(error);
  if (streaming_) {
    send_chunk(answer.event_name, answer.json);
    send_last(framing_.chunks ? "0\r\n\r\n" : "");
  } else {
    if (error.status() == 429 || error.status() == 503) headers_ += "Retry-After: 1\r\n";
    if (error.status() == 401) headers_ += "WWW-Authenticate: Bearer\r\n";
    send_whole(answer.status, kJsonType, answer.json);
  }
  abandon(answer.status);
}

void HttpExchange::client_left() {
  const std::scoped_lock lock(mutex_);
  if (!ended_) abandon(kClientLeftStatus);
}

bool HttpExchange::ended() const {
  const std::scoped_lock lock(mutex_);
  return ended_;
}

void HttpExchange::reroute(const Route& route) {
  const std::scoped_lock lock(mutex_);
  route_ = &route;
}

void HttpExchange::send_head(int status, std::string_view fields) {
  status_ = status;
  channel_->send(
      fmt::format("HTTP/1.1 {} {}\r\n{}{}Connection: {}\r\n\r\n", status, reason_phrase(status),
                  fields, headers_, framing_.keep_alive ? "keep-alive" : "close"),
      Channel::Then::kMore);
}

void HttpExchange::send_whole(int status, std::string_view content_type, std::string_view body) {
  send_head(status,
            fmt::format("Content-Type: {}\r\nContent-Length: {}\r\n", content_type, body.size()));
  send_last(framing_.head_only ? "" : body);
}

// Once for each token, so it allocates nothing for an event of the usual size.
void HttpExchange::send_chunk(std::string_view name, std::string_view data) {
  constexpr std::string_view kName = "event: ";
  constexpr std::string_view kData = "data: ";
  fmt::basic_memory_buffer<char, 1024> chunk;
  const auto add = [&chunk](auto... parts) { (chunk.append(std::string_view(parts)), ...); };
  if (framing_.chunks) {
    const size_t name_bytes = name.empty() ? 0 : kName.size() + name.size() + 1;
    fmt::format_to(fmt::appender(chunk), "{:x}\r\n", name_bytes + kData.size() + data.size() + 2);
  }
  if (!name.empty()) add(kName, name, "\n");
  add(kData, data, framing_.chunks ? "\n\n\r\n" : "\n\n");
  channel_->send({chunk.data(), chunk.size()}, Channel::Then::kMore);
}

void HttpExchange::send_last(std::string_view bytes) {
  ended_ = true;
  channel_->send(bytes, framing_.keep_alive ? Channel::Then::kNextRequest : Channel::Then::kClose);
}

void HttpExchange::abandon(int status) {
  status_ = status;
  ended_ = abandoned_ = true;
  if (on_abandoned_) post(std::exchange(on_abandoned_, nullptr));
}

}  // namespace warploom
