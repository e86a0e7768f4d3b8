// Messages between servers, through UCX. `libucp.so.0` is opened when the first is made.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>

#include "comm/message.h"
#include "transfer/socket_address.h"
#include "transfer/wire.h"

namespace warploom {

using LinkId = uint64_t;  // Never 0, and never used again.

// Only `wake` may be called by a second thread.
class Network {
 public:
  using Duration = std::chrono::steady_clock::duration;

  // Pieces pass through so many buffers. A link takes a quarter at most, so that a frozen peer
  // cannot hold up the others.
  static constexpr int kBuffers = 16;

  // Called only from `progress`, and free to call the other methods. What a peer sends is not
  // trusted: an Error from on_message closes that link.
  class Listener {
   public:
    virtual ~Listener() = default;
    virtual void on_accept(LinkId link) = 0;
    virtual void on_message(LinkId link, const WireHeader& header, std::span<std::byte> body) = 0;
    virtual void on_close(LinkId link, const std::string& reason) = 0;
  };

  // `staging` is the buffers, and outlives it. A link is closed if a message takes `timeout`.
  // Throws InputError without UCX.
  Network(std::span<std::byte> staging, Duration timeout);
  ~Network();
  Network(const Network&) = delete;
  Network& operator=(const Network&) = delete;

  int listen(const HostAndPort& place);          // Returns the port. Throws InputError.
  LinkId connect(const SocketAddress& address);  // A failure comes as on_close.
  void close(LinkId link, const std::string& reason);

  // Both drop what is sent on a closed link.
  void send(LinkId link, const WireHeader& header, Message body = {});
  // Returns false, without a call of `fill`, if the link has to wait for a buffer.
  bool send_piece(LinkId link, const WireHeader& header, size_t bytes,
                  const std::function<void(std::byte*)>& fill);

  bool progress(Listener& listener);  // Returns whether anything happened.
  void sleep(Duration longest);       // Until there may be progress to make, or a `wake`.
  void wake();

 private:
  class State;
  std::unique_ptr<State> state_;
};

}  // namespace warploom
