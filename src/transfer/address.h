#pragma once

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

}  // namespace warploom
