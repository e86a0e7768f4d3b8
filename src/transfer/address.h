#pragma once

#include <sys/socket.h>

#include <optional>
#include <string>
#include <string_view>

namespace warploom {

struct HostAndPort {
  std::string host;
  int port = 0;

  // From "host:port" or "[::1]:port".
  static std::optional<HostAndPort> parse(std::string_view text);
  std::string text() const;
};

struct SocketAddress {
  sockaddr_storage storage{};
  socklen_t bytes = 0;

  // IPv4 if the host has that, as most listen on 0.0.0.0. May wait for a name server. Throws
  // InputError.
  static SocketAddress of(const HostAndPort& place);
};

}  // namespace warploom
