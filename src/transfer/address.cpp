#include "transfer/address.h"

#include <netdb.h>

#include <charconv>
#include <cstdint>
#include <cstring>

#include "base/error.h"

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

SocketAddress SocketAddress::of(const HostAndPort& place) {
  const addrinfo wanted{.ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  const std::string port = std::to_string(place.port);
  if (const int error = getaddrinfo(place.host.c_str(), port.c_str(), &wanted, &found)) {
    throw InputError("{} has no address: {}", place.host, gai_strerror(error));
  }
  const addrinfo* chosen = found;
  while (chosen->ai_family != AF_INET && chosen->ai_next != nullptr) chosen = chosen->ai_next;
  SocketAddress address{.bytes = chosen->ai_addrlen};
  std::memcpy(&address.storage, chosen->ai_addr, chosen->ai_addrlen);
  freeaddrinfo(found);
  return address;
}

}  // namespace warploom
