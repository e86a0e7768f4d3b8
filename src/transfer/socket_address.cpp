#include "transfer/socket_address.h"

#include <netdb.h>

#include <cstring>

#include "base/error.h"

namespace warploom {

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
