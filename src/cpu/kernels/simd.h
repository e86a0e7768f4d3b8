// The thin layer between kernels and an instruction set. Arithmetic is the compiler's own vector
// extension; intrinsics, in simd/, fill in what that lacks.
//
// Hazard: the linker keeps one copy of an inline function, maybe the one compiled for AVX-512. So
// all of this folder lives in a namespace named after its instruction set, and calls no inline
// function from outside it, not even std::min.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <utility>

#include "base/float8.h"
#include "base/half.h"

#if defined(__AVX2__)
#include "cpu/kernels/simd/x86.h"
#elif defined(__aarch64__)
#include "cpu/kernels/simd/neon.h"
#else
#include "cpu/kernels/simd/plain.h"
#endif

namespace warploom::cpu::WARPLOOM_ISA {

inline constexpr float kInfinity = __builtin_inff();
inline constexpr float kLargest = __FLT_MAX__;

inline Vec splat(float value) { return value - Vec{}; }

inline Bits lane_numbers() {
  static constexpr uint32_t kNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return read_bytes<Bits>(kNumbers);
}

inline int divide_up(int value, int divisor) { return (value + divisor - 1) / divisor; }

// Any address will do. GCC drops a call that it has not inlined early, as it sees no effect in it.
template <size_t kBytes>
[[gnu::always_inline]] inline void prefetch(uintptr_t address) {
#pragma GCC unroll 4
  for (size_t line = 0; line < kBytes; line += 64) {
    __builtin_prefetch(reinterpret_cast<const void*>(address + line), 0, 2);
  }
}

inline Vec load(const float* from) { return read_bytes<Vec>(from); }
inline Vec load(const Float16* from) { return from_float16(read_bytes<HalfBits>(from)); }
inline Vec load(const BFloat16* from) {
#ifdef __aarch64__
  return cast_bits<Vec>(vshll_n_u16(read_bytes<HalfBits>(from), 16));
#else
  return cast_bits<Vec>(widen(read_bytes<HalfBits>(from)) << 16);
#endif
}

inline Vec load(const Float8* from) {
  // In a half's low exponent bits, a code is 2^-8 of its value. Only NaN carries into the top one.
  const HalfBits code = widen(read_bytes<ByteBits>(from));
  const HalfBits half = (code + (code & 0x80)) << 7;
  return from_float16(half | ((half + 0x80) & 0x4000)) * 0x1p8F;
}

// The low byte of each lane.
inline void store_bytes(void* to, Bits bits) {
#ifdef __aarch64__
  const uint32_t bytes =
      vreinterpret_u32_u8(vqtbl1_u8(vreinterpretq_u8_u32(bits), uint8x8_t{0, 4, 8, 12}))[0];
#else
  const auto bytes = __builtin_convertvector(bits, ByteBits);
#endif
  std::memcpy(to, &bytes, sizeof(bytes));
}

inline void store(float* to, Vec v) { std::memcpy(to, &v, sizeof(v)); }
inline void store(Float16* to, Vec v) {
  const HalfBits bits = to_float16(v);
  std::memcpy(to, &bits, sizeof(bits));
}
inline void store(BFloat16* to, Vec v) {
#ifdef __AVX512BF16__
  const auto bits = _mm512_cvtneps_pbh(v);
#elif defined(__ARM_FEATURE_BF16_VECTOR_ARITHMETIC)
  const auto bits = vcvt_bf16_f32(v);
#else
  const auto wide = cast_bits<Bits>(v);
  const Bits rounded = wide + 0x7fffU + ((wide >> 16) & 1U);
  const Bits kept = (wide & 0x7fffffffU) > 0x7f800000U ? wide | 0x400000U : rounded;  // NaN.
  const auto bits = __builtin_convertvector(kept >> 16, HalfBits);
#endif
  std::memcpy(to, &bits, sizeof(bits));
}

inline void store(Float8* to, Vec v) {  // As from_float<Float8>.
  const auto bits = cast_bits<Bits>(v);
  const Vec magnitude = min(splat(kLargestFloat8), cast_bits<Vec>(bits & 0x7fffffffU));
  const auto wide = cast_bits<Bits>(magnitude);
  const Bits normal = (wide - (120U << 23) + 0x7ffffU + ((wide >> 20) & 1U)) >> 20;
  const Bits subnormal = cast_bits<Bits>(magnitude + 0x1p14F) - (141U << 23);
  const Bits code = magnitude < 0x1p-6F ? subnormal : min(normal, 0x7fU + Bits{});
  store_bytes(to, code | ((bits >> 24) & 0x80U));
}

// These two touch only the first `count` values, for the tail of a row. `count` is positive.
inline Vec load(const float* from, int count, float fill = 0) {
  if (count >= kLanes) return load(from);
  float values[kLanes];
  store(values, splat(fill));
  std::memcpy(values, from, count * sizeof(float));
  return load(values);
}
template <typename T>
void store(T* to, Vec v, int count) {
  if (count >= kLanes) return store(to, v);
  T values[kLanes];
  store(values, v);
  std::memcpy(to, values, count * sizeof(T));
}

// The lanes of `a` and `b` in turn, from lane kFirst on.
template <int kFirst, int... kLane>
Vec zip(Vec a, Vec b, std::integer_sequence<int, kLane...>) {
  return __builtin_shufflevector(a, b, (kFirst + kLane / 2 + kLane % 2 * kLanes)...);
}

// Each round moves one bit of an element's row into its lane.
inline void transpose(Vec (&square)[kLanes]) {
  constexpr int kHalf = kLanes / 2;
  constexpr std::make_integer_sequence<int, kLanes> kEachLane;
#pragma GCC unroll 4
  for (int round = 0; 1 << round < kLanes; ++round) {
    Vec zipped[kLanes];
#pragma GCC unroll 8
    for (int i = 0; i < kHalf; ++i) {
      zipped[2 * i] = zip<0>(square[i], square[kHalf + i], kEachLane);
      zipped[2 * i + 1] = zip<kHalf>(square[i], square[kHalf + i], kEachLane);
    }
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) square[i] = zipped[i];
  }
}

// Folds the lanes in halves: a fixed tree.
template <typename Combine>
float reduce(Vec v, Combine combine) {
  using Quad = float __attribute__((vector_size(16)));
  Quad quads[kLanes / 4];
  std::memcpy(quads, &v, sizeof(v));
#pragma GCC unroll 2
  for (int half = kLanes / 8; half > 0; half /= 2) {
#pragma GCC unroll 2
    for (int i = 0; i < half; ++i) quads[i] = combine(quads[i], quads[i + half]);
  }
  return combine(combine(quads[0][0], quads[0][2]), combine(quads[0][1], quads[0][3]));
}
inline float sum_lanes(Vec v) {
  return reduce(v, [](auto a, auto b) { return a + b; });
}
inline float max_lane(Vec v) {
  return reduce(v, [](auto a, auto b) { return max(a, b); });
}

// Within about 2e-7 of the result. Exactly 1 at 0, and exactly 0 below -87; it stops rising at 88.
inline Vec exp(Vec x) {
  constexpr float kShift = 0x1.8p23F;  // Adding it leaves the nearest integer in the low bits.
  const Vec clamped = max(splat(-87), min(splat(88), x));
  const Vec shifted = fma(clamped, splat(1.44269504F), splat(kShift));
  const Vec n = shifted - kShift;
  // x = n ln 2 + r, with ln 2 in two parts so that the first product is exact.
  const Vec r = fma(n, splat(2.12194440e-4F), fma(n, splat(-0.693359375F), clamped));
  Vec series = fma(r, splat(1.0F / 720), splat(1.0F / 120));
  series = fma(r, series, splat(1.0F / 24));
  series = fma(r, series, splat(1.0F / 6));
  series = fma(r, series, splat(0.5F));
  series = fma(r, series, splat(1));
  series = fma(r, series, splat(1));
  const auto power = cast_bits<Vec>((cast_bits<Bits>(shifted) + 127U) << 23);
  return x < -87.0F ? Vec{} : series * power;
}

}  // namespace warploom::cpu::WARPLOOM_ISA
