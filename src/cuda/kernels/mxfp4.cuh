// Turning MXFP4 into the 16-bit weights that wgmma reads.
#pragma once

#include <cstddef>

#include "cuda/kernels/mxfp4.h"
#include "cuda/kernels/values.cuh"

namespace warploom::cuda {

// One thread's block of an MxTile. A warpgroup covers the tile.
template <typename T>
class MxBlock {
 public:
  MxBlock() = default;

  __device__ explicit MxBlock(uint32_t tile)
      : codes_(in_shared<uint4>(tile + 16 * index())),
        exponent_(in_shared<uint8_t>(tile + offsetof(MxTile, exponents) + index())) {}

  // `rows` is the tile's 64 swizzled rows of 128 bytes.
  __device__ void unfold(uint32_t rows) const {
    const float scale = __uint_as_float(exponent_ << 23);
    const uint32_t scales = pack<bfloat16>(scale, scale);
    const uint32_t first = rows + index() / 2 * 128 + (index() % 2 * 4 ^ index() / 2 % 8) * 16;
    const uint32_t words[] = {codes_.x, codes_.y, codes_.z, codes_.w};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t magnitudes = words[i] & 0x77777777;
      const uint32_t even = words[i] << 4;  // Has the other codes' signs at the top of its bytes.
      const uint2 low = four(magnitudes, permute(even, words[i], 0x5140), scales);
      const uint2 high = four(magnitudes >> 16, permute(even, words[i], 0x7362), scales);
      in_shared<uint4>(first ^ 16 * i) = {low.x, low.y, high.x, high.y};
    }
  }

 private:
  __device__ static unsigned index() { return threadIdx.x % 128; }

  // Unlike __byte_perm, it spends no instruction on masking the selectors.
  __device__ static uint32_t permute(uint32_t low, uint32_t high, uint32_t selectors) {
    uint32_t bytes;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(low), "r"(high), "r"(selectors));
    return bytes;
  }

  // The magnitudes select the upper and the lower bytes of 0, 0.5, 1, 1.5, 2, 3, 4 and 6.
  __device__ static uint2 four(uint32_t magnitudes, uint32_t signs, uint32_t scales) {
    const uint32_t upper = permute(0x3f3f3f00, 0x40404040, magnitudes) | (signs & 0x80808080);
    const uint32_t lower = permute(0xc0800000, 0xc0804000, magnitudes);
    return {scaled(permute(lower, upper, 0x5140), scales),
            scaled(permute(lower, upper, 0x7362), scales)};
  }

  // In BF16, as FP16 cannot hold every scale.
  __device__ static uint32_t scaled(uint32_t pair, uint32_t scales) {
    asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(pair) : "r"(scales));
    if constexpr (!kIsHalf<T>) return pair;
    const float2 values = unpack<bfloat16>(pair);
    return pack<T>(values.x, values.y);
  }

  uint4 codes_;
  uint32_t exponent_;
};

}  // namespace warploom::cuda
