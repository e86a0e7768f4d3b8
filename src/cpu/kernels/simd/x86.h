// What vectors.h lists, for AVX-512 and AVX2.
#pragma once

#include <immintrin.h>

#include "cpu/kernels/simd/vectors.h"

namespace warploom::cpu::WARPLOOM_ISA {

#ifdef __AVX512F__

// The forms without a mask draw false warnings from GCC 12.
inline constexpr __mmask16 kAllLanes = 0xffff;

inline Vec fma(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }
inline Bits widen(HalfBits bits) {
  return cast_bits<Bits>(_mm512_maskz_cvtepu16_epi32(kAllLanes, cast_bits<__m256i>(bits)));
}
inline HalfBits widen(ByteBits bits) {
  return cast_bits<HalfBits>(_mm256_cvtepu8_epi16(cast_bits<__m128i>(bits)));
}
inline Vec from_float16(HalfBits bits) {
  return _mm512_maskz_cvtph_ps(kAllLanes, cast_bits<__m256i>(bits));
}
inline HalfBits to_float16(Vec v) {
  return cast_bits<HalfBits>(_mm512_maskz_cvtps_ph(kAllLanes, v, _MM_FROUND_TO_NEAREST_INT));
}
inline Vec from_float4(Bits codes) {
  constexpr Vec kValues{0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0F, -0.5, -1, -1.5, -2, -3, -4, -6};
  return _mm512_maskz_permutexvar_ps(kAllLanes, cast_bits<__m512i>(codes), kValues);
}
inline Ints dot_halves(Ints a, Ints b) {
  return cast_bits<Ints>(_mm512_madd_epi16(cast_bits<__m512i>(a), cast_bits<__m512i>(b)));
}
inline Shorts dot_bytes(Ints inputs, Ints codes) {
  return cast_bits<Shorts>(
      _mm512_maddubs_epi16(cast_bits<__m512i>(codes), cast_bits<__m512i>(inputs)));
}

#else

inline Vec fma(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }
inline Bits widen(HalfBits bits) {
  return cast_bits<Bits>(_mm256_cvtepu16_epi32(cast_bits<__m128i>(bits)));
}
inline HalfBits widen(ByteBits bits) {
  return cast_bits<HalfBits>(_mm_cvtepu8_epi16(_mm_cvtsi64_si128(cast_bits<int64_t>(bits))));
}
inline Vec from_float16(HalfBits bits) { return _mm256_cvtph_ps(cast_bits<__m128i>(bits)); }
inline HalfBits to_float16(Vec v) {
  return cast_bits<HalfBits>(_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
}
inline Vec from_float4(Bits codes) {
  constexpr Vec kMagnitudes{0, 0.5, 1, 1.5, 2, 3, 4, 6};
  const Vec magnitude = _mm256_permutevar8x32_ps(kMagnitudes, cast_bits<__m256i>(codes));
  return cast_bits<Vec>(cast_bits<Bits>(magnitude) | ((codes << 28) & 0x80000000U));
}
inline Ints dot_halves(Ints a, Ints b) {
  return cast_bits<Ints>(_mm256_madd_epi16(cast_bits<__m256i>(a), cast_bits<__m256i>(b)));
}
inline Shorts dot_bytes(Ints inputs, Ints codes) {
  return cast_bits<Shorts>(
      _mm256_maddubs_epi16(cast_bits<__m256i>(codes), cast_bits<__m256i>(inputs)));
}

#endif

}  // namespace warploom::cpu::WARPLOOM_ISA
