// The 8-bit float E4M3, one value at a time. It has no infinity, and 0x7f and 0xff are NaN.
#pragma once

#include <bit>
#include <cstdint>

#include "base/half.h"

namespace warploom {

struct Float8 {
  uint8_t bits;
};

inline constexpr float kLargestFloat8 = 448;

constexpr float to_float(Float8 value) {
  const uint32_t sign = (value.bits & 0x80U) << 24;
  const int32_t magnitude = value.bits & 0x7f;
  const uint32_t normal = (static_cast<uint32_t>(magnitude) << 20) + (120U << 23);
  const auto subnormal = std::bit_cast<uint32_t>(static_cast<float>(magnitude) * 0x1p-9F);
  const uint32_t number = select_bits(magnitude < 8, subnormal, normal);
  return std::bit_cast<float>(sign | select_bits(magnitude == 0x7f, 0x7fc00000U, number));
}

// What is too large becomes the largest.
template <>
constexpr Float8 from_float<Float8>(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  const uint32_t magnitude = bits & 0x7fffffffU;
  const auto order = static_cast<int32_t>(magnitude);
  const uint32_t normal = (magnitude - (120U << 23) + 0x7ffffU + ((magnitude >> 20) & 1U)) >> 20;
  // Floats near 2^14 are 2^-9 apart, like the subnormals, so this addition does the rounding.
  const uint32_t subnormal =
      std::bit_cast<uint32_t>(std::bit_cast<float>(magnitude) + 0x1p14F) - (141U << 23);
  const uint32_t finite = select_bits(order < (121 << 23), subnormal, normal);
  const uint32_t too_large = select_bits(order > 0x7f800000, 0x7fU, 0x7eU);
  const bool fits = order < std::bit_cast<int32_t>(kLargestFloat8);
  return {static_cast<uint8_t>(((bits >> 24) & 0x80U) | select_bits(fits, finite, too_large))};
}

}  // namespace warploom
