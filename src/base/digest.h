#pragma once

#include <cstddef>
#include <span>

#include "base/math.h"

namespace warploom {

// The same on every machine. It notices a mistake, and not a forgery.
constexpr uint64_t digest_of(std::span<const std::byte> bytes, uint64_t digest = 0) {
  for (const std::byte byte : bytes) digest = mix_bits(digest + static_cast<uint64_t>(byte));
  return digest;
}

}  // namespace warploom
