#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "server/route.h"

namespace warploom {

inline constexpr size_t kMaxHeaderBytes = size_t{64} << 10;
inline constexpr size_t kMaxBodyBytes = size_t{32} << 20;
inline constexpr size_t kMaxUnreadBytes = size_t{64} << 20;  // Of one stream.

class HttpServer {
 public:
  // Takes the port, or throws InputError. Port 0 is any free one. Clients wait until `run`.
  HttpServer(const std::string& host, uint16_t port);
  ~HttpServer();
  HttpServer(const HttpServer&) = delete;
  HttpServer& operator=(const HttpServer&) = delete;

  std::string url() const;

  // Calls `on_ready` and serves until SIGINT or SIGTERM. Then it drops every connection, and
  // returns when the routes have let go of their exchanges. Unknown paths get the first route's
  // error shape.
  void run(std::vector<Route> routes, const std::function<void()>& on_ready);

 private:
  class Listener;
  std::unique_ptr<Listener> listener_;
};

}  // namespace warploom
