// out = activation(in W^T + bias), for some rows and some panels of a PackedLinear.
//
// Work:   the weights pass once, in the order in which they lie, in slices that stay in the cache
//         while all rows use them.
// Floor:  weight bytes / memory bandwidth for few rows, the multipliers' rate for many.
#pragma once

#include "cpu/kernels/multiply.h"
#include "cpu/kernels/rows.h"

namespace warploom::cpu::WARPLOOM_ISA {

inline Vec activate(Activation activation, Vec x) {
  if (activation == Activation::kNone) return x;
  // Both are x * sigmoid(y), since 1 + tanh(z) = 2 sigmoid(2 z).
  const Vec y = activation == Activation::kSilu
                    ? x
                    : x * fma(x * x, splat(1.59576912F * 0.044715F), splat(1.59576912F));
  return x / (1.0F + exp(-y));
}

// From a panel's sums, [rows][kPanelWidth], to its columns of `out`.
template <typename Out>
void finish_panel(const PackedLinear& weight, ptrdiff_t panel, const float* sums, int rows,
                  Out* out, ptrdiff_t out_stride) {
  const Activation activation = weight.activation;
  const bool gated = weight.gated;
  const float* bias = weight.bias != nullptr ? weight.bias + panel * kPanelWidth : nullptr;
  const Vec low_bias = bias != nullptr ? load(bias) : Vec{};
  const Vec high_bias = bias != nullptr ? load(bias + kLanes) : Vec{};
  const int column = static_cast<int>(panel) * (gated ? kLanes : kPanelWidth);
  const int left = weight.outputs - column;
  out += column;
  for (int row = 0; row < rows; ++row, sums += kPanelWidth, out += out_stride) {
    const Vec low = activate(activation, load(sums) + low_bias);
    const Vec high = load(sums + kLanes) + high_bias;
    store(out, gated ? low * high : low, left);
    if (!gated && left > kLanes) store(out + kLanes, activate(activation, high), left - kLanes);
  }
}

template <typename T>
void linear(const PackedLinear& weight, const Matrix& in, const Matrix& out, Range rows,
            Range panels) {
  constexpr int kSliceBytes = 64 << 10;
  constexpr int kSliceSteps = kSliceBytes / kStepBytes<T>;
  // A single row is faster when it fetches just ahead of itself; four rows already are not.
  constexpr ptrdiff_t kNearValues = (2 << 10) / sizeof(T);
  const int depth = weight.depth;
  const int steps = depth / kGroup<T>;
  const int even_depth = divide_up(steps, divide_up(steps, kSliceSteps)) * kGroup<T>;
  const int row_count = rows.end - rows.begin;
  const Left<T>* inputs = row_of<Left<T>>(in, rows.begin);
  const T* slice =
      reinterpret_cast<const T*>(weight.weights) + ptrdiff_t{panels.begin} * depth * kPanelWidth;

  alignas(Vec) float sums[kMaxLinearRows * kPanelWidth];
  for (int panel = panels.begin; panel < panels.end; ++panel) {
    for (int done = 0; done < depth; done += even_depth) {
      const int slice_depth = min(even_depth, depth - done);
      const T* next = slice + static_cast<ptrdiff_t>(slice_depth) * kPanelWidth;
      const T* upcoming = row_count > 1 ? next : slice + kNearValues;
      multiply<T>(row_count, {.left = inputs + done,
                              .left_stride = in.stride,
                              .right = slice,
                              .right_columns = kPanelWidth,
                              .depth = slice_depth,
                              .sums = sums,
                              .sums_stride = kPanelWidth,
                              .accumulate = done > 0,
                              .upcoming = upcoming});
      slice = next;
    }
    write_row(out, rows.begin,
              [&](auto* to) { finish_panel(weight, panel, sums, row_count, to, out.stride); });
  }
}

}  // namespace warploom::cpu::WARPLOOM_ISA
