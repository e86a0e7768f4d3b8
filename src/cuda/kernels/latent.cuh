// What the kernels of latent.h share.
#pragma once

#include "cuda/kernels/latent.h"
#include "cuda/kernels/softmax.cuh"

namespace warploom::cuda {

// 64 values of 64 rows, swizzled.
inline constexpr int kLatentBlockBytes = 64 * 128;

template <typename T>
__device__ T* head_at(const HeadRows& rows, int row, int head) {
  return static_cast<T*>(rows.data) + int64_t{row} * rows.row_stride + head * rows.head_stride;
}

__device__ inline float* latent_part(const LatentDecodeParams& p, int part, int head) {
  return p.parts + (part * p.heads + head) * part_floats(kLatentRank);
}

}  // namespace warploom::cuda
