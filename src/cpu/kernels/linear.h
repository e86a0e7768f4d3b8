// out = activation(in W^T + bias), for some rows and some panels of a PackedLinear.
//
// Work:   the weights pass once, in the order in which they lie, in slices that stay in the cache
//         while all rows use them.
// Order:  with 8 bits, each block of inputs is summed alone, scaled, and added to those before it.
//         INT4 also cuts a block where a group ends.
//         MXFP4 gives the bits that its values would in the dtype.
// Floor:  weight bytes / memory bandwidth for few rows, the multipliers' rate for many.
#pragma once

#include "cpu/kernels/multiply.h"
#include "cpu/kernels/multiply_int4.h"
#include "cpu/kernels/multiply_int8.h"
#include "cpu/kernels/quantize.h"
#include "cpu/kernels/rows.h"

namespace warploom::cpu::WARPLOOM_ISA {

inline Vec activate(Activation activation, Vec x) {
  if (activation == Activation::kNone) return x;
  if (activation == Activation::kClampedSwiglu) {
    const Vec gate = min(splat(kSwigluLimit), x);
    return gate / (1.0F + exp(gate * -kSwigluSlope));
  }
  // Both are x * sigmoid(y), since 1 + tanh(z) = 2 sigmoid(2 z).
  const Vec y = activation == Activation::kSilu
                    ? x
                    : x * fma(x * x, splat(1.59576912F * 0.044715F), splat(1.59576912F));
  return x / (1.0F + exp(-y));
}

// What an activated gate is multiplied by.
inline Vec up_factor(Activation activation, Vec up) {
  if (activation != Activation::kClampedSwiglu) return up;
  return max(splat(-kSwigluLimit), min(splat(kSwigluLimit), up)) + 1.0F;
}

// From a panel's sums, [rows][kPanelWidth], to its columns of `out`.
template <typename Out>
void finish_panel(const PackedLinear& weight, ptrdiff_t panel, const float* sums, Range rows,
                  Out* out, ptrdiff_t out_stride) {
  const Activation activation = weight.activation;
  const bool gated = weight.gated;
  const float* const* row_biases = weight.row_biases;
  const float* bias = weight.bias != nullptr ? weight.bias + panel * kPanelWidth : nullptr;
  const Vec low_bias = bias != nullptr ? load(bias) : Vec{};
  const Vec high_bias = bias != nullptr ? load(bias + kLanes) : Vec{};
  const float* scales =
      weight.scaling == Scaling::kRows ? weight.scales + panel * kPanelWidth : nullptr;
  const Vec low_scale = scales != nullptr ? load(scales) : splat(1);
  const Vec high_scale = scales != nullptr ? load(scales + kLanes) : splat(1);
  const int column = static_cast<int>(panel) * (gated ? kLanes : kPanelWidth);
  const int left = weight.outputs - column;
  const auto put = [adds = weight.adds](Out* to, Vec values, int count) {
    if constexpr (std::is_same_v<Out, float>) {
      if (adds) values += load(to, count);
    }
    store(to, values, count);
  };
  out += column;
  for (int row = rows.begin; row < rows.end; ++row, sums += kPanelWidth, out += out_stride) {
    Vec low = fma(load(sums), low_scale, low_bias);
    Vec high = fma(load(sums + kLanes), high_scale, high_bias);
    if (const float* own = row_biases != nullptr ? row_biases[row] : nullptr) {
      low += load(own + panel * kPanelWidth);
      high += load(own + panel * kPanelWidth + kLanes);
    }
    low = activate(activation, low);
    put(out, gated ? low * up_factor(activation, high) : low, left);
    if (!gated && left > kLanes) put(out + kLanes, activate(activation, high), left - kLanes);
  }
}

// Part of a panel's depth, and the rows to multiply it by.
struct Slice {
  const PackedLinear& weight;
  const Matrix& in;
  int first_row;
  int rows;
  int panel;
  int start;  // In the depth, at a multiple of kFloat8Block.
  int depth;
  const std::byte* weights;
  const std::byte* upcoming;
  float* sums;  // [kMaxLinearRows][kPanelWidth]; to be overwritten at start 0, else added to.
};

template <typename T, auto kMultiply = multiply<Product<T>>>
void sum_floats(const Slice& slice) {
  kMultiply(slice.rows, {.left = row_of<Left<T>>(slice.in, slice.first_row) + slice.start,
                         .left_stride = slice.in.stride,
                         .right = reinterpret_cast<const T*>(slice.weights),
                         .right_columns = kPanelWidth,
                         .depth = slice.depth,
                         .sums = slice.sums,
                         .sums_stride = kPanelWidth,
                         .accumulate = slice.start > 0,
                         .upcoming = slice.upcoming});
}

// No processor multiplies FP8, so each block of weights is widened to T, once for all rows.
template <typename T, auto kMultiply = multiply<Product<T>>>
void sum_float8(const Slice& slice) {
  const PackedLinear& weight = slice.weight;
  alignas(Vec) T wide[kFloat8Block * kPanelWidth];
  alignas(Vec) float dots[kMaxLinearRows * kPanelWidth];
  for (int done = 0; done < slice.depth; done += kFloat8Block) {
    const int start = slice.start + done;
    const int block = start / kFloat8Block;
    const int depth = min(kFloat8Block, slice.depth - done);
    widen_codes(reinterpret_cast<const Float8*>(slice.weights) + done * kPanelWidth,
                depth * kPanelWidth, wide, slice.upcoming + done * kPanelWidth);
    kMultiply(slice.rows, {.left = codes_of<T>(slice.in, slice.first_row) + start,
                           .left_stride = slice.in.stride,
                           .right = wide,
                           .right_columns = kPanelWidth,
                           .depth = depth,
                           .sums = dots,
                           .sums_stride = kPanelWidth,
                           .accumulate = false,
                           .upcoming = wide});
    const ptrdiff_t scales = (ptrdiff_t{slice.panel} * weight.scale_blocks + block) * kPanelWidth;
    for (int column = 0; column < kPanelWidth; column += kLanes) {
      const Vec weight_scale =
          weight.scaling == Scaling::kBlocks ? load(weight.scales + scales + column) : splat(1);
      for (int row = 0; row < slice.rows; ++row) {
        const int at = row * kPanelWidth + column;
        const Vec scale = weight_scale * blocks_of(slice.in, slice.first_row + row)[block].scale;
        store(slice.sums + at,
              fma(load(dots + at), scale, start > 0 ? load(slice.sums + at) : Vec{}));
      }
    }
  }
}

// Like FP8, but the widened weights include their exponents, so nothing cuts the sums.
template <typename T, auto kMultiply = multiply<Product<T>>>
void sum_mx(const Slice& slice) {
  constexpr int kWideDepth = 4 * kMxBlock;
  const ptrdiff_t first = ptrdiff_t{slice.panel} * slice.weight.depth + slice.start;
  const uint8_t* exponents = slice.weight.exponents + first / kMxBlock * kPanelWidth;
  alignas(Vec) T wide[kWideDepth * kPanelWidth];
  for (int done = 0; done < slice.depth; done += kWideDepth) {
    const int depth = min(kWideDepth, slice.depth - done);
    for (int k = 0; k < depth; k += kMxBlock, exponents += kPanelWidth) {
      const int offset = (done + k) * kPanelWidth / 2;
      prefetch<kMxBlock * kPanelWidth / 2>(reinterpret_cast<uintptr_t>(slice.upcoming) + offset);
      widen_mx_block(slice.weights + offset, exponents, wide + k * kPanelWidth);
    }
    kMultiply(slice.rows, {.left = row_of<Left<T>>(slice.in, slice.first_row) + slice.start + done,
                           .left_stride = slice.in.stride,
                           .right = wide,
                           .right_columns = kPanelWidth,
                           .depth = depth,
                           .sums = slice.sums,
                           .sums_stride = kPanelWidth,
                           .accumulate = slice.start + done > 0,
                           .upcoming = wide});
  }
}

template <typename Dot, auto kMultiply = multiply<Int8Product<Dot>>>
void sum_int8(const Slice& slice) {
  if (slice.start == 0) std::memset(slice.sums, 0, sizeof(float) * slice.rows * kPanelWidth);
  kMultiply(slice.rows, {.left = codes_of<int8_t>(slice.in, slice.first_row) + slice.start,
                         .blocks = blocks_of(slice.in, slice.first_row) + slice.start / kInt8Block,
                         .left_stride = slice.in.stride,
                         .right = reinterpret_cast<const uint8_t*>(slice.weights),
                         .depth = slice.depth,
                         .sums = slice.sums,
                         .upcoming = slice.upcoming});
}

// `depth` places of a slice, from `done` on.
template <typename Dot, bool kSpread>
Int4Product<Dot, kSpread> int4_product(const Slice& slice, int done, int depth) {
  const PackedLinear& weight = slice.weight;
  const int start = slice.start + done;
  const int group = weight.int4.group;
  const std::byte* header =
      weight.weights + slice.panel * weight.panel_bytes +
      ptrdiff_t{start / group} * (kInt4HeaderBytes + group * (kPanelWidth / 2));
  const std::byte* right = header + kInt4HeaderBytes + start % group * (kPanelWidth / 2);
  return {.left = codes_of<int8_t>(slice.in, slice.first_row) + start,
          .blocks = blocks_of(slice.in, slice.first_row) + start / kInt8Block,
          .left_stride = slice.in.stride,
          .header = header,
          .right = right,
          .group = group,
          .skipped = start % group,
          .depth = depth,
          .sums = slice.sums,
          .upcoming = slice.upcoming + (right - slice.weights)};
}

// For many rows, the codes are taken apart once, in pieces that stay in the nearest cache.
template <typename Dot>
void sum_int4(const Slice& slice) {
  if (slice.start == 0) std::memset(slice.sums, 0, sizeof(float) * slice.rows * kPanelWidth);
  if (slice.rows <= 2 * Int4Product<Dot, false>::kMostRows) {
    return multiply(slice.rows, int4_product<Dot, false>(slice, 0, slice.depth));
  }
  constexpr int kPieceDepth = (20 << 10) / kPanelWidth;
  static_assert(kPieceDepth % kInt8Block == 0);
  alignas(Vec)
      std::byte spread[kPieceDepth / kInt4Unit * (kInt4Unit * kPanelWidth + kSpreadHeaderBytes)];
  for (int done = 0; done < slice.depth; done += kPieceDepth) {
    auto product = int4_product<Dot, true>(slice, done, min(kPieceDepth, slice.depth - done));
    spread_codes(product, spread);
    product.right = spread;
    multiply(slice.rows, product);
  }
}

inline void sum_and_finish(void (*sum)(const Slice&), const PackedLinear& weight, const Matrix& in,
                           const Matrix& out, Range rows, Range panels) {
  constexpr int kSliceBytes = 64 << 10;
  // A single row is faster when it fetches just ahead of itself; four rows already are not.
  constexpr int kNearBytes = 2 << 10;
  const int depth = weight.depth;
  const int depth_bytes = weight.value_bits * kPanelWidth / 8;  // For each input.
  const int slices = divide_up(depth, kSliceBytes / depth_bytes);
  const int even_depth = divide_up(depth, slices * kFloat8Block) * kFloat8Block;
  const int row_count = rows.end - rows.begin;
  const std::byte* weights = weight.weights + panels.begin * weight.panel_bytes;
  const auto headers_before = [&](int place) {
    return weight.quantization == Quantization::kInt4 ? divide_up(place, weight.int4.group) : 0;
  };

  alignas(Vec) float sums[kMaxLinearRows * kPanelWidth];
  for (int panel = panels.begin; panel < panels.end; ++panel) {
    for (int start = 0; start < depth; start += even_depth) {
      const int slice_depth = min(even_depth, depth - start);
      const int headers = headers_before(start + slice_depth) - headers_before(start);
      const std::byte* next = weights + slice_depth * depth_bytes + headers * kInt4HeaderBytes;
      sum({.weight = weight,
           .in = in,
           .first_row = rows.begin,
           .rows = row_count,
           .panel = panel,
           .start = start,
           .depth = slice_depth,
           .weights = weights,
           .upcoming = row_count > 1 ? next : weights + kNearBytes,
           .sums = sums});
      weights = next;
    }
    write_row(out, rows.begin,
              [&](auto* to) { finish_panel(weight, panel, sums, rows, to, out.stride); });
  }
}

template <auto kSum>
void linear(const PackedLinear& weight, const Matrix& in, const Matrix& out, Range rows,
            Range panels) {
  sum_and_finish(kSum, weight, in, out, rows, panels);
}

}  // namespace warploom::cpu::WARPLOOM_ISA
