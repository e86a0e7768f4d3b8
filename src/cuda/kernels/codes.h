// A matrix in FP8, as kernels write it. backend/quantization.h has the arithmetic.
#pragma once

#include <cstdint>

#include "backend/quantization.h"

namespace warploom::cuda {

struct DeviceCodes {
  uint8_t* data;   // [rows, stride], or null if there are none. Past a row's end they are zero.
  float* scales;   // [blocks of kFloat8Block columns, scale_stride]; one block if `by_rows`.
  int32_t stride;  // A multiple of kFloat8Block.
  int32_t scale_stride;
  bool by_rows;
};

}  // namespace warploom::cuda
