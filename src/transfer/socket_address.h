#pragma once

#include <sys/socket.h>

#include "transfer/address.h"

namespace warploom {

struct SocketAddress {
  sockaddr_storage storage{};
  socklen_t bytes = 0;

  // IPv4 if the host has that, as most listen on 0.0.0.0. May wait for a name server. Throws
  // InputError.
  static SocketAddress of(const HostAndPort& place);
};

}  // namespace warploom
