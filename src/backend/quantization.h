// What quantized weights, activations and cache mean, as arithmetic that host and device code
// share.
//
// A value is its code times a scale. A run of values that shares a scale is quantized by its
// largest magnitude: code = round(value * (1 / scale)), with the scale given below. A scale never
// spans two tokens, so a row's bits do not depend on the batch.
//
//            weights                            their inputs
//   FP8      a scale for each row, or for each  a scale for each token if a norm writes them and
//            block of 128 by 128, as stored     the weights have one for each row; otherwise for
//                                               each 128 values of a token
//   INT8     a scale for each row               a scale for each 64 values of a token
//
// MXFP4 weights take inputs that are not quantized. A code is 4 bits, the even column's in the low
// half of a byte, and each kMxBlock of a row share an exponent. The product is that of weights
// which were rounded to the dtype, as BF16 holds them exactly.
//
// An INT4 weight is (code - zero) * scale, with both integers from 0 to 15. Neighbours in a row
// share their zero and scale, as Int4Form says. The GPU rounds the scale and then the weight to the
// dtype, and takes inputs that are not quantized. The CPU takes inputs as for INT8.
//
// An FP8 cache has a scale for each key and each value of a head. Queries are not quantized.
#pragma once

#include <bit>
#include <cstdint>
#include <string_view>

#include "base/float8.h"

namespace warploom {

enum class Quantization : uint8_t { kNone, kFloat8, kInt8, kMxFloat4, kInt4 };

// As in `--quantization`, which does not offer MXFP4.
constexpr std::string_view name_of(Quantization quantization) {
  if (quantization == Quantization::kNone) return "none";
  if (quantization == Quantization::kMxFloat4) return "mxfp4";
  if (quantization == Quantization::kInt4) return "int4";
  return quantization == Quantization::kFloat8 ? "fp8" : "int8";
}

// What shares a scale along a row.
enum class Scaling : uint8_t { kNone, kRows, kBlocks };

inline constexpr int kFloat8Block = 128;
inline constexpr int kScaleRunRows = 64;  // Half a block, as stacked heads of 64 shift blocks so.
inline constexpr int kInt8Block = 64;
inline constexpr float kLargestInt8 = 127;

inline constexpr int kInt4Unit = 32;

// A row of INT4 has `places`, each for one of its columns or for none.
struct Int4Form {
  int places = 0;  // A multiple of kInt4Unit.
  int group = 0;   // Places that share a scale, likewise. The last group may have fewer.
  // If not, place i is column i and there are no others. GPTQ's `desc_act` groups any columns.
  bool reorders = false;

  constexpr int groups() const { return (places + group - 1) / group; }
  bool operator==(const Int4Form&) const = default;
};

inline constexpr int kMxBlock = 32;
inline constexpr int kLargestMxExponent = 252;  // Keeps every value finite in FP32.

// The exponent 0 stands for 2^-127, which counts as zero.
constexpr float mx_value(uint8_t code, uint8_t exponent) {
  constexpr float kMagnitudes[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
  const float magnitude = kMagnitudes[code % 8] * std::bit_cast<float>(uint32_t{exponent} << 23);
  return code % 16 < 8 ? magnitude : -magnitude;
}

// The floor keeps a run of zeros from dividing by zero.
constexpr float scale_for(float largest_value, float largest_code) {
  return (largest_value > 0x1p-40F ? largest_value : 0x1p-40F) * (1 / largest_code);
}

constexpr float float8_scale(float largest) { return scale_for(largest, kLargestFloat8); }
constexpr float int8_scale(float largest) { return scale_for(largest, kLargestInt8); }

constexpr Float16 cache_scale(float largest) {
  const float scale = float8_scale(largest);
  return from_float<Float16>(scale > 0x1p-24F ? scale : 0x1p-24F);
}

}  // namespace warploom
