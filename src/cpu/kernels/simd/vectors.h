// The vector types of one instruction set. x86.h, neon.h and plain.h each give the same few
// functions on them, and simd.h chooses one:
//
//   fma, widen, from_float16, to_float16
//   from_float4  the value of the MXFP4 code in each lane's low four bits, without its exponent
//   dot_halves   for each lane, the sum of the products of its two signed halves
//   dot_bytes    for each half, the sum of the products of its signed inputs and 4-bit codes
#pragma once

#include <cstdint>
#include <cstring>

namespace warploom::cpu::WARPLOOM_ISA {

// kTileRows rows of two vectors of sums fit in the registers, beside their operands.
#if defined(__AVX512F__)
inline constexpr int kLanes = 16;
inline constexpr int kTileRows = 8;
#elif defined(__AVX2__)
inline constexpr int kLanes = 8;
inline constexpr int kTileRows = 6;
#elif defined(__aarch64__)
inline constexpr int kLanes = 4;
inline constexpr int kTileRows = 8;  // Each also holds a vector of its factors.
#else
inline constexpr int kLanes = 4;
inline constexpr int kTileRows = 4;
#endif

using Vec = float __attribute__((vector_size(kLanes * 4)));
using Bits = uint32_t __attribute__((vector_size(kLanes * 4)));
using Ints = int32_t __attribute__((vector_size(kLanes * 4)));
using Shorts = int16_t __attribute__((vector_size(kLanes * 4)));
using HalfBits = uint16_t __attribute__((vector_size(kLanes * 2)));
using ByteBits = uint8_t __attribute__((vector_size(kLanes)));

template <typename To, typename From>
To cast_bits(From from) {
  return __builtin_bit_cast(To, from);
}

template <typename T>
T read_bytes(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof(T));
  return value;
}

// Of numbers or of vectors. `b` wins when either is NaN.
template <typename T>
T min(T a, T b) {
  return a < b ? a : b;
}
template <typename T>
T max(T a, T b) {
  return a > b ? a : b;
}

}  // namespace warploom::cpu::WARPLOOM_ISA
