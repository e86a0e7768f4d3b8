// What vectors.h lists, for Armv8-A. Its intrinsics are always inlined, so none is shared.
#pragma once

#include <arm_neon.h>

#include "cpu/kernels/simd/vectors.h"

namespace warploom::cpu::WARPLOOM_ISA {

inline Vec fma(Vec a, Vec b, Vec c) { return vfmaq_f32(c, a, b); }
inline Bits widen(HalfBits bits) { return vmovl_u16(bits); }
inline HalfBits widen(ByteBits bits) {
  return vget_low_u16(vmovl_u8(vreinterpret_u8_u32(vdup_n_u32(cast_bits<uint32_t>(bits)))));
}
inline Vec from_float16(HalfBits bits) { return vcvt_f32_f16(vreinterpret_f16_u16(bits)); }
inline HalfBits to_float16(Vec v) { return vreinterpret_u16_f16(vcvt_f16_f32(v)); }
inline Vec from_float4(Bits codes) {
  // In a float's low exponent bits, a code is 2^-126 of its value. Arm is not slow on subnormals.
  return cast_bits<Vec>(cast_bits<Bits>(cast_bits<Ints>(codes << 28) >> 6) & 0x81c00000U) *
         0x1p126F;
}
inline Ints dot_halves(Ints a, Ints b) {
  const int16x8_t x = vreinterpretq_s16_s32(a);
  const int16x8_t y = vreinterpretq_s16_s32(b);
  return vpaddq_s32(vmull_s16(vget_low_s16(x), vget_low_s16(y)), vmull_high_s16(x, y));
}
// Here the codes may be any signed bytes.
inline Shorts dot_bytes(Ints inputs, Ints codes) {
  const int8x16_t x = vreinterpretq_s8_s32(inputs);
  const int8x16_t y = vreinterpretq_s8_s32(codes);
  return vpaddq_s16(vmull_s8(vget_low_s8(x), vget_low_s8(y)), vmull_high_s8(x, y));
}

}  // namespace warploom::cpu::WARPLOOM_ISA
