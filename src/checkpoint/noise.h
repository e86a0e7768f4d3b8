#pragma once

#include <string_view>

#include "backend/backend.h"

namespace warploom {

// The spread with which transformers initializes weights, and close to that of trained ones.
inline constexpr float kNoiseDeviation = 0.02F;

// Bell-shaped noise around zero, made at the speed of a copy. A value depends only on the name, the
// width and its place: not on how rows are chunked, nor (beyond rounding) on the dtype.
MatrixSource noise_matrix(std::string_view name, int rows, int cols);

// The like, stored in FP8. Its scales vary by a quarter.
MatrixSource float8_noise_matrix(std::string_view name, int rows, int cols, Scaling scaling);

}  // namespace warploom
