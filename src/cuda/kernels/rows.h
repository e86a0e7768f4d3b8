// The kernels that give each row a block: embedding, rotary angles, and the residual with its norm.
//
// Order:  a row's sums use a tree that depends on its width alone.
// Graphs: row counts come from device memory, and blocks past them do nothing.
// Needs:  widths and strides that are multiples of 8.
#pragma once

#include <cstdint>

#include "cuda/kernels/device_step.h"

namespace warploom::cuda {

inline constexpr int kNormVectors = 2;  // Of 8 values, held by each thread.
inline constexpr int kMaxRowWidth = 1024 * 8 * kNormVectors;

constexpr int row_threads(int width) { return round_up(ceil_div(width, 8 * kNormVectors), 32); }

struct EmbedParams {
  const DeviceStep* step;
  const TokenId* slot_tokens;
  const void* tokens;     // [vocabulary, width]
  const void* positions;  // [positions, width], or null.
  void* out;
  int32_t out_stride;
  int32_t width;
};

struct RotaryAnglesParams {  // A thread for each frequency.
  const DeviceStep* step;
  const float* frequencies;
  float* angles;
  int32_t stride;
  float scale;
};

struct AddNormParams {
  const DeviceStep* step;
  void* residual;
  const void* branch;  // Or null.
  void* out;
  const float* weight;
  const float* bias;  // Or null.
  int32_t stride;     // Of all three matrices.
  int32_t width;
  float epsilon;
  bool subtract_mean;
  bool gather_outputs;
};

}  // namespace warploom::cuda
