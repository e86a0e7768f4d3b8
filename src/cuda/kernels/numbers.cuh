#pragma once

#include "cuda/kernels/ops.h"
#include "cuda/kernels/values.cuh"

namespace warploom::cuda {

// `offset` is in elements, and not strided.
template <typename V>
__device__ V read(const Numbers& numbers, int64_t index, int64_t offset = 0) {
  const int64_t at = index * numbers.stride + offset;
  const void* data = numbers.data;
  if (data == nullptr) return static_cast<V>(numbers.constant);
  switch (numbers.element) {
    case Element::kInt32:
      return static_cast<V>(static_cast<const int32_t*>(data)[at]);
    case Element::kInt64:
      return static_cast<V>(static_cast<const int64_t*>(data)[at]);
    case Element::kFloat16:
      return static_cast<V>(unpack<float16>(static_cast<const uint16_t*>(data)[at]).x);
    case Element::kBFloat16:
      return static_cast<V>(unpack<bfloat16>(static_cast<const uint16_t*>(data)[at]).x);
    default:
      return static_cast<V>(static_cast<const float*>(data)[at]);
  }
}

}  // namespace warploom::cuda
