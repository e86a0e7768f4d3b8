// Quantizing to FP8, with the same codes as the host's arithmetic gives.
#pragma once

#include "cuda/kernels/codes.h"
#include "cuda/kernels/values.cuh"

namespace warploom::cuda {

class Quantizer {
 public:
  // One Newton step rounds the inverse correctly. It has to be: 16-bit values often fall exactly
  // between two codes.
  __device__ explicit Quantizer(float scale) : scale_(scale) {
    const float guess = fast_inverse(scale);
    inverse_ = fmaf(guess, fmaf(-scale, guess, 1), guess);
  }

  __device__ float scale() const { return scale_; }

  __device__ uint32_t operator()(float a, float b, float c, float d) const {
    uint32_t codes;
    asm("{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1;"
        "  cvt.rn.satfinite.e4m3x2.f32 high, %4, %3; mov.b32 %0, {low, high}; }"
        : "=r"(codes)
        : "f"(a * inverse_), "f"(b * inverse_), "f"(c * inverse_), "f"(d * inverse_));
    return codes;
  }

  __device__ uint2 operator()(const Vector& v) const {
    return {(*this)(v.at[0], v.at[1], v.at[2], v.at[3]),
            (*this)(v.at[4], v.at[5], v.at[6], v.at[7])};
  }

 private:
  float scale_;
  float inverse_;
};

// Two pairs of codes, each times a pair of FP16 scales, as FP16.
__device__ inline uint2 widen(uint32_t codes, uint32_t scales) {
  uint2 pairs;
  asm("{ .reg .b16 a, b; mov.b32 {a, b}, %2;"
      "  cvt.rn.f16x2.e4m3x2 %0, a; cvt.rn.f16x2.e4m3x2 %1, b;"
      "  mul.rn.f16x2 %0, %0, %3; mul.rn.f16x2 %1, %1, %3; }"
      : "=&r"(pairs.x), "=&r"(pairs.y)
      : "r"(codes), "r"(scales));
  return pairs;
}

__device__ inline uint8_t* codes_at(const DeviceCodes& codes, int row, int col) {
  return codes.data + int64_t{row} * codes.stride + col;
}

__device__ inline float& scale_at(const DeviceCodes& codes, int row, int col) {
  return codes.scales[col / kFloat8Block * codes.scale_stride + row];
}

// A vector's codes.
struct Quantized {
  uint2 bits;
  float scale;

  // Neighbouring lanes hold neighbouring vectors, which are zero past the row's end. `row_largest`
  // counts only `by_rows`. The whole warp must call it.
  __device__ static Quantized of(const Vector& values, bool by_rows, float row_largest) {
    const Quantizer quantize(float8_scale(
        by_rows ? row_largest : reduce_lanes<kFloat8Block / 8>(values.largest(), Max{})));
    return {quantize(values), quantize.scale()};
  }

  __device__ void store(const DeviceCodes& codes, int row, int col) const {
    *reinterpret_cast<uint2*>(codes_at(codes, row, col)) = bits;
    if ((codes.by_rows ? col : col % kFloat8Block) == 0) scale_at(codes, row, col) = scale;
  }
};

// Both of those, for a row of `width`.
__device__ inline void store_codes(const DeviceCodes& codes, int row, int col, int width,
                                   const Vector& values, float row_largest) {
  const Quantized quantized = Quantized::of(values, codes.by_rows, row_largest);
  if (col < width) quantized.store(codes, row, col);
}

}  // namespace warploom::cuda
