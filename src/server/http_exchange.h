// An exchange whose answer becomes the bytes of an HTTP response.
#pragma once

#include <memory>
#include <mutex>
#include <string>
#include <string_view>

#include "server/http_syntax.h"
#include "server/route.h"

namespace warploom {

class Service;

enum class Threads {
  kRequest,
  kReply,  // An exchange's tasks run in order, one at a time.
  kAdmin,  // Just one, as loading a model may take minutes.
  kLog,    // Just one, so that a blocked stderr holds up no answer.
};

// An exchange's link to its connection and the server's threads. Any thread may call any method.
class Channel {
 public:
  enum class Then { kMore, kNextRequest, kClose };

  virtual ~Channel() = default;
  virtual void send(std::string_view bytes, Then then) = 0;
  virtual void post(Threads threads, Exchange::Task task) = 0;
};

class HttpExchange final : public Exchange, public std::enable_shared_from_this<HttpExchange> {
 public:
  HttpExchange(HttpRequest request, Framing framing, std::unique_ptr<Channel> channel,
               Service& service, const Route& route);
  ~HttpExchange() override;  // Logs the request.
  HttpExchange(const HttpExchange&) = delete;
  HttpExchange& operator=(const HttpExchange&) = delete;

  void add_header(std::string_view name, std::string_view value) override;
  void respond_with(int status, std::string_view content_type, std::string_view body) override;
  void begin_events() override;
  void send_named_event(std::string_view name, std::string_view data) override;
  void end_events() override;
  void post(Task task) override { post_to(Threads::kReply, std::move(task)); }
  void on_abandoned(Task task) override;
  void add_to_log(std::string_view pairs) override;

  void post_to(Threads threads, Task task);
  void guard(const Task& task);  // Runs it here, and fails with what it throws.
  void fail(const HttpError& error);
  void client_left();
  bool ended() const;
  void reroute(const Route& route);

 private:
  // These need the mutex.
  void send_head(int status, std::string_view fields);
  void send_whole(int status, std::string_view content_type, std::string_view body);
  void send_chunk(std::string_view name, std::string_view data);
  void send_last(std::string_view bytes);
  void abandon(int status);

  std::unique_ptr<Channel> channel_;  // First, as the server lasts until it is destroyed.
  Service& service_;
  const std::string id_;

  mutable std::mutex mutex_;
  const Route* route_;
  Framing framing_;
  std::string headers_;
  std::string log_pairs_;
  Task on_abandoned_;
  int status_ = 0;  // For the log: an error within a stream has its own.
  bool streaming_ = false;
  bool ended_ = false;
  bool abandoned_ = false;
};

}  // namespace warploom
