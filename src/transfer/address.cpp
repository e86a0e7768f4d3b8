#include "transfer/address.h"

#include <fmt/format.h>

#include <charconv>
#include <cstdint>

namespace warploom {

std::optional<HostAndPort> HostAndPort::parse(std::string_view text) {
  const size_t colon = text.rfind(':');
  std::string_view host = text.substr(0, colon);
  const std::string_view digits = colon == std::string_view::npos ? "" : text.substr(colon + 1);
  uint16_t port = 0;
  const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), port);
  const bool in_brackets = host.starts_with('[') && host.ends_with(']');
  if (in_brackets) host = host.substr(1, host.size() - 2);
  if (port == 0 || end != digits.data() + digits.size() || host.empty() ||
      host.find_first_of(in_brackets ? "/ " : "/ :") != std::string_view::npos) {
    return std::nullopt;
  }
  return HostAndPort{std::string(host), port};
}

std::string HostAndPort::text() const {
  if (host.find(':') == std::string::npos) return fmt::format("{}:{}", host, port);
  return fmt::format("[{}]:{}", host, port);
}

}  // namespace warploom
