// Between floats and codes, bit for bit as backend/quantization.h defines them. Its functions may
// run here only at compile time (see simd.h).
#pragma once

#include "cpu/kernels.h"
#include "cpu/kernels/multiply.h"
#include "cpu/kernels/rows.h"
#include "cpu/kernels/simd.h"

namespace warploom::cpu::WARPLOOM_ISA {

template <typename T>
T* codes_of(const Matrix& matrix, int row) {
  return static_cast<T*>(matrix.codes.data) + static_cast<ptrdiff_t>(row) * matrix.stride;
}

inline InputBlock* blocks_of(const Matrix& matrix, int row) {
  return reinterpret_cast<InputBlock*>(matrix.codes.scales) +
         static_cast<ptrdiff_t>(row) * (matrix.stride / kInt8Block);
}

// A scale is proportional to the largest magnitude, down to a floor.
struct ScaleRule {
  float of_one;
  float of_zero;
};

inline constexpr ScaleRule kFloat8Rule{float8_scale(1), float8_scale(0)};
inline constexpr ScaleRule kInt8Rule{int8_scale(1), int8_scale(0)};
inline constexpr ScaleRule kCacheRule{float8_scale(1), to_float(cache_scale(0))};

inline float scale_of(const float* values, int count, ScaleRule rule) {
  Vec largest{};
  for (int i = 0; i < count; i += kLanes) {
    const auto bits = cast_bits<Bits>(load(values + i, count - i));
    largest = max(cast_bits<Vec>(bits & 0x7fffffffU), largest);
  }
  return max(max_lane(largest) * rule.of_one, rule.of_zero);
}

// To nearest even: the sum leaves the integer in its low bits.
inline Bits round_to_int8(Vec v) {
  constexpr float kShift = 0x1.8p23F;
  const Vec clamped = max(min(v, splat(kLargestInt8)), splat(-kLargestInt8));  // Even NaN.
  return cast_bits<Bits>(clamped + kShift) - cast_bits<Bits>(splat(kShift));
}

// A whole block: the rows of a matrix with codes are padded with zeros.
inline InputBlock quantize_int8_block(const float* values, int8_t* codes) {
  const float scale = scale_of(values, kInt8Block, kInt8Rule);
  const float inverse = 1 / scale;
  const auto quantize_unit = [&](int start) {
    Bits sum{};
    for (int i = start; i < start + kInt4Unit; i += kLanes) {
      const Bits code = round_to_int8(load(values + i) * inverse);
      store_bytes(codes + i, code);
      sum -= code;
    }
    return static_cast<int16_t>(sum_lanes(__builtin_convertvector(cast_bits<Ints>(sum), Vec)));
  };
  const int16_t first = quantize_unit(0);
  const int16_t second = quantize_unit(kInt4Unit);
  return {scale, kInt8Offset * (first + second), {first, second}};
}

// FP8 codes are held as `Wide`.
template <typename Wide>
void quantize_row(const Matrix& matrix, int row) {
  const int cols = matrix.cols;
  const float* values = row_of<float>(matrix, row);
  InputBlock* block = blocks_of(matrix, row);
  if (matrix.codes.quantization == Quantization::kInt8) {
    int8_t* codes = codes_of<int8_t>(matrix, row);
    for (int i = 0; i < cols; i += kInt8Block)
      *block++ = quantize_int8_block(values + i, codes + i);
    return;
  }
  const bool by_rows = matrix.codes.scaling == Scaling::kRows;
  Wide* codes = codes_of<Wide>(matrix, row);
  float scale = by_rows ? scale_of(values, cols, kFloat8Rule) : 0;
  for (int start = 0; start < cols; start += kFloat8Block, ++block) {
    const int end = min(start + kFloat8Block, cols);
    if (!by_rows) scale = scale_of(values + start, end - start, kFloat8Rule);
    block->scale = scale;
    const float inverse = 1 / scale;
    for (int i = start; i < end; i += kLanes) {
      Float8 rounded[kLanes];
      store(rounded, load(values + i) * inverse);
      store(codes + i, load(rounded));
    }
  }
}

inline void reorder_row(const Matrix& in, const int32_t* order, const Matrix& matrix, int row) {
  float* values = row_of<float>(matrix, row);
  const bool is_short = in.dtype == DType::kBFloat16;
  for (int place = 0; place < matrix.cols; ++place) {
    const int column = order[place];
    values[place] = column < 0 ? 0
                    : is_short
                        ? cast_bits<float>(uint32_t{row_of<BFloat16>(in, row)[column].bits} << 16)
                        : row_of<float>(in, row)[column];
  }
  quantize_row<float>(matrix, row);
}

inline float quantize_weights(Quantization quantization, const float* values, int count,
                              void* codes) {
  const bool int8 = quantization == Quantization::kInt8;
  const float scale = scale_of(values, count, int8 ? kInt8Rule : kFloat8Rule);
  const float inverse = 1 / scale;
  if (!int8) {
    copy_scaled(values, inverse, count, static_cast<Float8*>(codes));
    return scale;
  }
  for (int i = 0; i < count; i += kLanes) {
    uint8_t rounded[kLanes];
    store_bytes(rounded, round_to_int8(load(values + i, count - i) * inverse) + kInt8Offset);
    uint8_t* to = static_cast<uint8_t*>(codes) + i;
    if (count - i >= kLanes) {
      std::memcpy(to, rounded, kLanes);
    } else {
      std::memcpy(to, rounded, count - i);
    }
  }
  return scale;
}

// In place, so that what is left rounds to the codes. Returns the scale.
inline Float16 divide_by_cache_scale(float* values, int count) {
  const HalfBits scale = to_float16(splat(scale_of(values, count, kCacheRule)));
  copy_scaled(values, 1 / from_float16(scale)[0], count, values);
  return {scale[0]};
}

// In whole vectors, so up to one more than `count` fills. Fetches as many bytes from `upcoming`.
template <typename Wide>
void widen_codes(const Float8* codes, int count, Wide* wide, const void* upcoming) {
  for (int i = 0; i < count; i += kLanes) {
    prefetch<1>(reinterpret_cast<uintptr_t>(upcoming) + i);
    store(wide + i, load(codes + i));
  }
}

// One block of a panel of MXFP4 weights, as a right operand of [kMxBlock, kPanelWidth].
template <typename Wide>
void widen_mx_block(const std::byte* codes, const uint8_t* exponents, Wide* wide) {
  for (int column = 0; column < kPanelWidth; column += kLanes) {
    const auto scale = cast_bits<Vec>(widen(widen(read_bytes<ByteBits>(exponents + column))) << 23);
#pragma GCC unroll 4
    for (int k = 0; k < kMxBlock; k += kNibbleGroup) {
      const auto word = read_bytes<Bits>(codes + (k * kPanelWidth + column * kNibbleGroup) / 2);
      const auto values = [&](int i) { return from_float4(word >> (4 * i)) * scale; };
#pragma GCC unroll 8
      for (int i = 0; i < kNibbleGroup; i += kGroup<Wide>) {
        Wide* to = wide + right_offset<Wide>(k + i, column, kPanelWidth);
        if constexpr (kGroup<Wide> == 1) {
          store(to, values(i));
        } else {  // The floats' low halves are zero.
          const Bits pairs = (cast_bits<Bits>(values(i)) >> 16) | cast_bits<Bits>(values(i + 1));
          std::memcpy(to, &pairs, sizeof(pairs));
        }
      }
    }
  }
}

}  // namespace warploom::cpu::WARPLOOM_ISA
