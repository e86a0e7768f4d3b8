// Plain values, and strings and vectors of them, as bytes. All ranks run the same build.
#pragma once

#include <algorithm>
#include <cstddef>
#include <span>
#include <type_traits>
#include <vector>

#include "base/error.h"

namespace warploom {

using Message = std::vector<std::byte>;

template <typename... Parts>
Message pack_message(const Parts&... parts) {
  Message message;
  const auto put = [&]<typename T>(const T* values, size_t count) {
    static_assert(std::is_trivially_copyable_v<T>);
    const auto bytes = std::as_bytes(std::span(values, count));
    message.resize(message.size() + bytes.size());
    std::ranges::copy(bytes, message.end() - std::ssize(bytes));
  };
  const auto put_part = [&](const auto& part) {
    if constexpr (requires { part.data(); }) {
      const size_t count = part.size();
      put(&count, 1);
      put(part.data(), count);
    } else {
      put(&part, 1);
    }
  };
  (put_part(parts), ...);
  return message;
}

// Reads parts in the order in which they were packed.
class MessageReader {
 public:
  explicit MessageReader(Message message) : message_(std::move(message)) {}

  template <typename... Parts>
  void read(Parts&... parts) {
    (read_part(parts), ...);
  }

  template <typename Part>
  Part next() {
    Part part{};
    read_part(part);
    return part;
  }

 private:
  template <typename Part>
  void read_part(Part& part) {
    if constexpr (requires { part.data(); }) {
      const auto count = next<size_t>();
      check_room(count, sizeof(*part.data()));
      part.resize(count);
      copy_to(std::as_writable_bytes(std::span(part)));
    } else {
      copy_to(std::as_writable_bytes(std::span(&part, 1)));
    }
  }

  void check_room(size_t count, size_t bytes_each) const {
    if (count <= (message_.size() - offset_) / bytes_each) return;
    throw Error("a message is cut short; run the same build on every host");
  }

  void copy_to(std::span<std::byte> bytes) {
    check_room(bytes.size(), 1);
    std::copy_n(message_.data() + offset_, bytes.size(), bytes.data());
    offset_ += bytes.size();
  }

  Message message_;
  size_t offset_ = 0;
};

}  // namespace warploom
