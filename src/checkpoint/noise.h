#pragma once

#include <string_view>

#include "backend/backend.h"
#include "checkpoint/tensor_spec.h"

namespace warploom {

// The spread with which transformers initializes weights, and close to that of trained ones.
inline constexpr float kNoiseDeviation = 0.02F;

// Bell-shaped noise around zero, made at the speed of a copy. A value depends only on the name, the
// width and its place: not on how rows are chunked, nor (beyond rounding) on the dtype.
MatrixSource noise_matrix(std::string_view name, int rows, int cols);

// The like, stored in FP8. Its scales vary by a quarter.
MatrixSource float8_noise_matrix(std::string_view name, int rows, int cols, Scaling scaling);

// The like in MXFP4, with every code as likely as the next. `cols` is a multiple of kMxBlock.
MatrixSource mx_noise_matrix(std::string_view name, int rows, int cols);

// How noise stands in for a tensor. At most one of these is set.
struct NoiseForm {
  Scaling float8 = Scaling::kNone;
  bool mxfp4 = false;
  float gain = 1;  // Multiplies the deviation.
  bool int8 = false;
  int int4_group = 0;     // It may exceed the width.
  bool reorders = false;  // Only beside `int4_group`. Matrices of one width have one order.
};

MatrixSource noise_matrix(const TensorSpec& tensor, const NoiseForm& form);

}  // namespace warploom
