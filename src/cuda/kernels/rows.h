// The kernels that give each row a block: embedding, rotary angles, gathering, norms,
// factors and quantization.
//
// Order:  a row's sums use a tree that depends on its width alone.
// Graphs: row counts come from device memory, and blocks past them do nothing.
// Needs:  widths and strides that are multiples of 8.
#pragma once

#include <cstdint>

#include "cuda/kernels/codes.h"
#include "cuda/kernels/device_step.h"

namespace warploom::cuda {

inline constexpr int kNormVectors = 2;  // Of 8 values, held by each thread.
inline constexpr int kMaxRowWidth = 1024 * 8 * kNormVectors;

constexpr int row_threads(int width) { return round_up(ceil_div(width, 8 * kNormVectors), 32); }

struct EmbedParams {
  const DeviceStep* step;
  const TokenId* slot_tokens;
  const void* tokens;     // [vocabulary, table_stride]
  const void* positions;  // [positions, table_stride], or null.
  void* out;
  int32_t table_stride;
  int32_t out_stride;
  int32_t width;
  float scale;
};

struct RotaryAnglesParams {  // A thread for each frequency.
  const DeviceStep* step;
  const float* frequencies;
  float* angles;
  int32_t stride;
  float scale;
};

struct CopyRowsParams {       // Of 16-bit values.
  const DeviceStep* gathers;  // If not null, row i comes from that of this step's output i.
  const int32_t* rows;
  const void* in;
  void* out;
  int32_t in_stride;
  int32_t out_stride;
  int32_t cols;
};

struct NormParams {
  const int32_t* rows;
  const void* in;
  void* out;
  DeviceCodes codes;  // If there are any, they are written instead of `out`.
  const float* weight;
  const float* bias;  // Or null.
  int32_t in_stride;
  int32_t out_stride;
  int32_t width;
  float epsilon;
  bool subtract_mean;
};

// Of Backend::add_normalized: `in` is the branch, and `out` the sum.
struct AddNormalizedParams : NormParams {
  const float* scale;  // Or null.
};

// Of Backend::multiply, for values without codes.
struct MultiplyParams {
  const int32_t* rows;
  const void* in;
  const void* factors;
  void* out;
  int32_t in_stride;
  int32_t factors_stride;
  int32_t out_stride;
  int32_t width;
  bool by_sigmoid;
};

inline constexpr int kCapThreads = 256;  // Each takes 4 values, so many blocks take a row.

struct CapParams {
  const int32_t* rows;
  float* values;
  int32_t stride;
  float cap;
};

// One thread tells the host that the kernels ahead have ended.
struct CountLayerParams {
  int64_t* count;
  int64_t* reported;  // Pinned. It is only written, as a read would cross the bus.
  int32_t layers;
};

inline constexpr int kQuantizeThreads = 256;

// For weights as they load, and for the few writers that cannot quantize by themselves.
struct QuantizeParams {
  const int32_t* rows;  // Or null, for as many as there are blocks.
  const void* values;
  int32_t stride;
  int32_t width;
  DeviceCodes codes;
};

}  // namespace warploom::cuda
