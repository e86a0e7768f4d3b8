// Turning INT4 and MXFP4 into pairs of 16-bit weights.
#pragma once

#include "cuda/kernels/integer_gemm.h"
#include "cuda/kernels/values.cuh"

namespace warploom::cuda {

// From nibbles 0 and 4, and a word of scales as in IntegerLayout. The difference is exact, so only
// the product rounds.
template <typename T>
__device__ uint32_t int4_pair(uint32_t codes, uint32_t scale_and_zero) {
  const PairOf<T> both = reinterpret_cast<const PairOf<T>&>(scale_and_zero);
  uint32_t based;
  asm("lop3.b32 %0, %1, 0x000f000f, %2, 0xea;"
      : "=r"(based)
      : "r"(codes), "r"(code_base(kIsHalf<T>) * 0x10001U));
  const PairOf<T> weights = __hmul2_rn(
      __hsub2_rn(reinterpret_cast<const PairOf<T>&>(based), {both.y, both.y}), {both.x, both.x});
  return reinterpret_cast<const uint32_t&>(weights);
}

// Unlike __byte_perm, it spends no instruction on masking the selectors.
__device__ inline uint32_t permute(uint32_t low, uint32_t high, uint32_t selectors) {
  uint32_t bytes;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(low), "r"(high), "r"(selectors));
  return bytes;
}

// The lower or upper four of eight codes. They are scaled in BF16, as FP16 cannot hold every scale.
template <typename T>
__device__ uint2 mx_pairs(uint32_t codes, bool upper, uint32_t exponent) {
  const uint32_t scales = exponent * 0x00800080;
  // The magnitudes select the high and the low bytes of 0, 0.5, 1, 1.5, 2, 3, 4 and 6.
  const uint32_t magnitudes = (codes & 0x77777777) >> (upper ? 16 : 0);
  const uint32_t signs = permute(codes << 4, codes, upper ? 0x7362 : 0x5140) & 0x80808080;
  const uint32_t high = permute(0x3f3f3f00, 0x40404040, magnitudes) | signs;
  const uint32_t low = permute(0xc0800000, 0xc0804000, magnitudes);
  const auto scaled = [&](uint32_t selectors) {
    const uint32_t pair = multiply_pairs<bfloat16>(permute(low, high, selectors), scales);
    const float2 values = unpack<bfloat16>(pair);
    return kIsHalf<T> ? pack<T>(values.x, values.y) : pair;
  };
  return {scaled(0x5140), scaled(0x7362)};
}

}  // namespace warploom::cuda
