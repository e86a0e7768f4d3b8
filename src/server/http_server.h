#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>

namespace warploom {

class Router;

inline constexpr size_t kMaxBodyBytes = size_t{32} << 20;
inline constexpr size_t kMaxUnreadBytes = size_t{64} << 20;  // Of one stream.

struct HttpOptions {
  std::string host = "127.0.0.1";
  uint16_t port = 8000;  // 0 is any free one.
  size_t max_body_bytes = kMaxBodyBytes;
  double grace_seconds = 25;  // Within the 30 that Kubernetes allows by default.
};

class HttpServer {
 public:
  // Takes the port, or throws InputError. Clients wait until `run`.
  explicit HttpServer(const HttpOptions& options);
  ~HttpServer();
  HttpServer(const HttpServer&) = delete;
  HttpServer& operator=(const HttpServer&) = delete;

  std::string url() const;
  bool is_local() const;  // Only this machine can connect.

  // Calls `on_ready` and serves until it is stopped. From then on new requests are refused. After
  // SIGTERM the running ones have the grace time to finish; after SIGINT, a second signal or
  // `stop` they end with a 503 at once.
  //
  // Returns false if work that cannot be interrupted, such as a download, still holds an exchange
  // some seconds later. The process must then exit without destroying anything.
  [[nodiscard]] bool run(const Router& router, const std::function<void()>& on_ready);

  void stop();  // Any thread may call this.

 private:
  class Listener;
  std::unique_ptr<Listener> listener_;
};

}  // namespace warploom
