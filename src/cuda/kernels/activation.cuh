// The activations of a product's sums.
#pragma once

#include "backend/activation.h"
#include "cuda/kernels/values.cuh"

namespace warploom::cuda {

// As GemmParams defines it. One special function takes half the time of two, and its 11 bits are
// plenty after FP8 inputs.
template <bool kCoarse>
__device__ float activated(float v, float linear, float cubic) {
  if constexpr (kCoarse) {
    const float half = 0.5F * v;
    return fmaf(half, fast_tanh(half * fmaf(v * v, cubic, linear)), half);
  } else {
    const float slope = fmaf(v * v, -kLog2E * cubic, -kLog2E * linear);
    return v * fast_inverse(1 + fast_exp2(v * slope));
  }
}

// What Activation::kClampedSwiglu does first.
__device__ inline float clamped(float v, bool is_up) {
  v = fminf(v, kSwigluLimit);
  return is_up ? fmaxf(v, -kSwigluLimit) + 1 : v;
}

}  // namespace warploom::cuda
