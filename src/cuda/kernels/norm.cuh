// A norm of rows.h, over a row that the block holds in registers.
#pragma once

#include "cuda/kernels/codes.cuh"
#include "cuda/kernels/rows.h"

namespace warploom::cuda {

// Where this thread's vector i lies.
__device__ inline int vector_col(int i) { return 8 * (i * blockDim.x + threadIdx.x); }

// Calls visit(i, col) for each of this thread's vectors.
template <typename Visit>
__device__ void for_each_vector(int width, Visit visit) {
#pragma unroll
  for (int i = 0; i < kNormVectors; ++i) {
    if (vector_col(i) < width) visit(i, vector_col(i));
  }
}

template <typename T>
class RowNorm {
 public:
  __device__ explicit RowNorm(const NormParams& params) : p_(params) {
    for_each_vector(p_.width, [&](int i, int col) { weights_[i] = Vector::load(p_.weight + col); });
  }

  // `values` are zeros past the width. The whole block must call these two.
  __device__ void apply(Vector (&values)[kNormVectors]) const {
    const auto for_each = [&](auto visit) { for_each_vector(p_.width, visit); };
    if (p_.subtract_mean) {
      float sum = 0;
      for_each([&](int i, int) {
        for (const float value : values[i].at) sum += value;
      });
      const float mean = reduce_block(sum, Sum{}) / p_.width;
      for_each([&](int i, int) {
        for (float& value : values[i].at) value -= mean;
      });
    }
    float squares = 0;
    for_each([&](int i, int) { squares += values[i].sum_of_squares(); });
    const float inverse = rsqrtf(reduce_block(squares, Sum{}) / p_.width + p_.epsilon);

    for_each([&](int i, int col) {
#pragma unroll
      for (int j = 0; j < 8; ++j) values[i].at[j] *= inverse * weights_[i].at[j];
      if (p_.bias != nullptr) values[i] += Vector::load(p_.bias + col);
    });
  }

  __device__ void write(int row, Vector (&values)[kNormVectors]) const {
    const auto for_each = [&](auto visit) { for_each_vector(p_.width, visit); };
    apply(values);
    if (p_.codes.data == nullptr) {
      T* out = static_cast<T*>(p_.out) + int64_t{row} * p_.out_stride;
      for_each([&](int i, int col) { values[i].store(out + col); });
      return;
    }
    float largest = 0;
    if (p_.codes.by_rows) {
      for_each([&](int i, int) { largest = fmaxf(largest, values[i].largest()); });
      largest = reduce_block(largest, Max{});
    }
#pragma unroll
    for (int i = 0; i < kNormVectors; ++i) {
      store_codes(p_.codes, row, vector_col(i), p_.width, values[i], largest);
    }
  }

 private:
  const NormParams& p_;
  Vector weights_[kNormVectors];
};

}  // namespace warploom::cuda
