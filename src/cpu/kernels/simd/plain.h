// What vectors.h lists, in plain C++. It is compiled like the rest of the program, so it may call
// base/half.h.
#pragma once

#include "base/half.h"
#include "cpu/kernels/simd/vectors.h"

namespace warploom::cpu::WARPLOOM_ISA {

inline Vec fma(Vec a, Vec b, Vec c) { return a * b + c; }
inline Bits widen(HalfBits bits) { return __builtin_convertvector(bits, Bits); }
inline HalfBits widen(ByteBits bits) { return __builtin_convertvector(bits, HalfBits); }
inline Vec from_float16(HalfBits bits) {
  // The product moves the exponent's bias, and normalizes subnormals.
  const Bits wide = widen(bits);
  const Vec magnitude = cast_bits<Vec>((wide & 0x7fffU) << 13) * 0x1p112F;
  const Bits special = cast_bits<Bits>(magnitude >= 0x1p16F) & 0x7f800000U;
  return cast_bits<Vec>(cast_bits<Bits>(magnitude) | special | ((wide & 0x8000U) << 16));
}
inline HalfBits to_float16(Vec v) {
  HalfBits bits{};
  for (int lane = 0; lane < kLanes; ++lane) bits[lane] = from_float<Float16>(v[lane]).bits;
  return bits;
}
inline Vec from_float4(Bits codes) {
  // As a normal number, the two lowest codes would be 0.5 and 0.75.
  const auto normal = cast_bits<Vec>(((codes & 7U) << 22) + (126U << 23));
  const Vec magnitude = min(normal, normal + normal - 1.0F);
  return cast_bits<Vec>(cast_bits<Bits>(magnitude) | ((codes << 28) & 0x80000000U));
}
inline Ints dot_halves(Ints a, Ints b) {
  return (a << 16 >> 16) * (b << 16 >> 16) + (a >> 16) * (b >> 16);
}
inline Shorts dot_bytes(Ints inputs, Ints codes) {
  const auto a = cast_bits<Shorts>(inputs);
  const auto b = cast_bits<Shorts>(codes);
  return (a << 8 >> 8) * (b & 0xff) + (a >> 8) * (b >> 8);
}

}  // namespace warploom::cpu::WARPLOOM_ISA
