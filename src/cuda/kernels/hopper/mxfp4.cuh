// Turning MXFP4 into the 16-bit weights that wgmma reads.
#pragma once

#include <cstddef>

#include "cuda/kernels/four_bits.cuh"
#include "cuda/kernels/mxfp4.h"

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
    const uint32_t first = rows + index() / 2 * 128 + (index() % 2 * 4 ^ index() / 2 % 8) * 16;
    const uint32_t words[] = {codes_.x, codes_.y, codes_.z, codes_.w};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint2 low = mx_pairs<T>(words[i], false, exponent_);
      const uint2 high = mx_pairs<T>(words[i], true, exponent_);
      in_shared<uint4>(first ^ 16 * i) = {low.x, low.y, high.x, high.y};
    }
  }

 private:
  __device__ static unsigned index() { return threadIdx.x % 128; }

  uint4 codes_;
  uint32_t exponent_;
};

}  // namespace warploom::cuda
