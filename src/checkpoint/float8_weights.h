// Weights stored as FP8 codes, beside a tensor of scales.
#pragma once

#include <string>
#include <vector>

#include "backend/backend.h"
#include "checkpoint/safetensors.h"

namespace warploom {

// Every scale multiplies its codes, whatever its name. It is finite and not negative, but may be 0.
struct WeightScales {
  Scaling scaling = Scaling::kRows;
  std::vector<float> values;  // [rows], or row-major by blocks, of which the last may be partial.

  bool operator==(const WeightScales&) const = default;
};

// The scales of a [rows, cols] weight. Their shape says what shares one; a lone scale is given to
// each row. Throws InputError for any other shape or dtype, or a bad value.
WeightScales read_scales(const std::string& name, const StoredTensor& stored, int rows, int cols);

// `codes` is only ever read as DType::kFloat8.
MatrixSource scaled_matrix(MatrixSource codes, WeightScales scales);

}  // namespace warploom
