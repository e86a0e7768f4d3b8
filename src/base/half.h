// The 16-bit floats, one value at a time. Free of branches, so that loops over them vectorize.
#pragma once

#include <bit>
#include <cstdint>

namespace warploom {

struct Float16 {
  uint16_t bits;
};

struct BFloat16 {
  uint16_t bits;
};

// `condition ? a : b`, in a form that compilers do not turn into a jump.
constexpr uint32_t select_bits(bool condition, uint32_t a, uint32_t b) {
  const uint32_t mask = 0U - static_cast<uint32_t>(condition);
  return (a & mask) | (b & ~mask);
}

constexpr float to_float(float value) { return value; }

constexpr float to_float(BFloat16 value) {
  return std::bit_cast<float>(static_cast<uint32_t>(value.bits) << 16);
}

constexpr float to_float(Float16 value) {
  const uint32_t sign = (value.bits & 0x8000U) << 16;
  const int32_t magnitude = value.bits & 0x7fff;
  const uint32_t rebias = select_bits(magnitude >= 0x7c00, 224U << 23, 112U << 23);
  const uint32_t normal = (static_cast<uint32_t>(magnitude) << 13) + rebias;
  const auto subnormal = std::bit_cast<uint32_t>(static_cast<float>(magnitude) * 0x1p-24F);
  return std::bit_cast<float>(sign | select_bits(magnitude < 0x400, subnormal, normal));
}

// Rounds to nearest even. A NaN stays one.
template <typename T>
constexpr T from_float(float value);

template <>
constexpr float from_float<float>(float value) {
  return value;
}

template <>
constexpr BFloat16 from_float<BFloat16>(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  const bool nan = static_cast<int32_t>(bits & 0x7fffffffU) > 0x7f800000;
  const uint32_t rounded = bits + 0x7fffU + ((bits >> 16) & 1U);
  return {static_cast<uint16_t>(select_bits(nan, bits | 0x400000U, rounded) >> 16)};
}

template <>
constexpr Float16 from_float<Float16>(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  const uint32_t magnitude = bits & 0x7fffffffU;
  const auto order = static_cast<int32_t>(magnitude);
  const uint32_t normal = (magnitude - (112U << 23) + 0xfffU + ((magnitude >> 13) & 1U)) >> 13;
  // Floats near 0.5 are 2^-24 apart, like the subnormals, so this addition does the rounding.
  const uint32_t subnormal =
      std::bit_cast<uint32_t>(std::bit_cast<float>(magnitude) + 0.5F) - (126U << 23);
  const uint32_t finite = select_bits(order < (113 << 23), subnormal, normal);
  const uint32_t too_large = select_bits(order > 0x7f800000, 0x7e00U, 0x7c00U);
  return {static_cast<uint16_t>(((bits >> 16) & 0x8000U) |
                                select_bits(order >= (143 << 23), too_large, finite))};
}

}  // namespace warploom
