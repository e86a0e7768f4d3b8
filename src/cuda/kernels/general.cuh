// What the kernels of general.h share.
#pragma once

#include "cuda/kernels/cache.cuh"
#include "cuda/kernels/general.h"

namespace warploom::cuda {

// A block is 64 tokens or query rows of 128 bytes each, swizzled.
using BlockLayout = CacheLayout<128, false>;
inline constexpr int kSwizzledBytes = BlockLayout::kBlockBytes;

// Of the queries, the weights, and K and V in shared memory.
template <typename T, bool kFloat8>
using OperandOf = std::conditional_t<kFloat8, float16, T>;

// The key heads begin where one more query head would.
template <typename T>
__device__ T* query_at(const GeneralParams& p, int row, int head) {
  return static_cast<T*>(const_cast<void*>(p.qkv)) + int64_t{row} * p.qkv_stride +
         head * p.query_stride;
}

template <typename T>
__device__ T* output_at(const GeneralParams& p, int row, int head) {
  return static_cast<T*>(p.out) + int64_t{row} * p.out_stride + head * p.head_dim;
}

__device__ inline float sigmoid_of(float gate) {
  return fast_inverse(1 + fast_exp2(-gate * kLog2E));
}

}  // namespace warploom::cuda
