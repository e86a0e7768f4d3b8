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
    if constexpr (kLevel >= 89) {
      asm("{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1;"
          "  cvt.rn.satfinite.e4m3x2.f32 high, %4, %3; mov.b32 %0, {low, high}; }"
          : "=r"(codes)
          : "f"(a * inverse_), "f"(b * inverse_), "f"(c * inverse_), "f"(d * inverse_));
    } else {
      const auto code = [&](float v) -> uint32_t { return from_float<Float8>(v * inverse_).bits; };
      codes = code(a) | code(b) << 8 | code(c) << 16 | code(d) << 24;
    }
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

// The lower or upper pair of four codes, exactly. Without an instruction for it, their bits move to
// where T has its own, and a power of two makes up for the exponent's other bias.
template <typename T>
__device__ uint32_t widen_pair(uint32_t codes, bool upper) {
  if constexpr (kLevel >= 89 && kIsHalf<T>) {
    uint32_t pair;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;"
        : "=r"(pair)
        : "h"(static_cast<uint16_t>(upper ? codes >> 16 : codes)));
    return pair;
  } else {
    const uint32_t spread = __byte_perm(codes, 0, upper ? 0x3424 : 0x1404);
    return multiply_pairs<T>((spread & 0x80008000) | (spread & 0x7f007f00) >> (kIsHalf<T> ? 1 : 4),
                             kIsHalf<T> ? 0x5c005c00 : 0x7b807b80);  // 2^8 or 2^120
  }
}

// Two pairs of codes, each times a pair of FP16 scales, as FP16.
__device__ inline uint2 widen(uint32_t codes, uint32_t scales) {
  return {multiply_pairs<float16>(widen_pair<float16>(codes, false), scales),
          multiply_pairs<float16>(widen_pair<float16>(codes, true), scales)};
}

// A unit of an FP8 cache, as cache.cuh lays it out.
struct WidenedUnit {
  uint4 chunk;
  uint4 twin;

  __device__ static WidenedUnit of(uint4 codes, uint32_t scale) {
    const uint32_t both = scale * 0x10001U;
    const uint2 x = widen(codes.x, both), y = widen(codes.y, both);
    const uint2 z = widen(codes.z, both), w = widen(codes.w, both);
    return {{x.x, y.x, z.x, w.x}, {x.y, y.y, z.y, w.y}};
  }
};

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
