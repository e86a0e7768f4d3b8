// The kernels that only warploom.ops needs. Most turn a caller's tensors into what the engine's
// kernels read. They run on a borrowed stream, so none overlaps another.
#pragma once

#include <cstdint>

#include "cuda/kernels/device_step.h"
#include "cuda/kernels/spans.h"

namespace warploom::cuda {

inline constexpr int kOpsThreads = 1024;

enum class Element : uint8_t {
  kFloat32 = static_cast<uint8_t>(DType::kFloat32),
  kFloat16 = static_cast<uint8_t>(DType::kFloat16),
  kBFloat16 = static_cast<uint8_t>(DType::kBFloat16),
  kFloat8 = static_cast<uint8_t>(DType::kFloat8),
  kInt32,
  kInt64,
};

// Evenly spaced values of any Element but FP8.
struct Numbers {
  const void* data = nullptr;  // If null, all are `constant`.
  int64_t stride = 0;
  Element element = Element::kFloat32;
  double constant = 0;
};

// to[line][group * group_floats + i] = from[line][group][i / repeats]. Zeros end each line.
struct StagedFloats {
  Numbers from;
  int32_t group_floats;
  int32_t line_floats;
  int32_t lines = 1;
  int64_t line_stride = 0;  // Of `from`, as is the group's.
  int32_t groups = 1;
  int64_t group_stride = 0;
  int32_t repeats = 1;
  float* to = nullptr;
};

inline constexpr int kMaxStaged = 3;

struct StageParams {
  StagedFloats floats[kMaxStaged];
  int32_t tensors;
  int32_t count;
  int32_t* count_to;  // May be null.
};

// For one block. The rows lie in runs of equal room, and each run has one expert.
struct ListSpansParams {
  int32_t runs;
  int32_t run_rows;
  int32_t rows;
  int32_t experts;
  // One of these two has data. A run is whole and has the expert of its first row, if that is one;
  // or run i has expert i and so many rows.
  Numbers row_experts;
  Numbers run_counts;
  int32_t span_rows;
  Span* spans;
  SpanCounts* counts;
};

struct ListOutputsParams {  // A thread for each. Its slot is its row.
  int32_t count;
  Numbers seeds;
  Numbers positions;
  Numbers temperature;
  Numbers top_k;
  Numbers top_p;
  Numbers min_p;
  StepOutput* outputs;
  SampleResult* results;
  DeviceStep* step;
};

inline constexpr int kRotateThreads = 128;

struct RotateParams {  // A block for each row of heads.
  const void* in;
  void* out;  // May be `in`.
  int32_t in_stride;
  int32_t out_stride;
  int32_t heads;
  Numbers positions;
  Numbers frequencies;
};

}  // namespace warploom::cuda
