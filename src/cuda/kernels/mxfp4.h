// MXFP4 weights in device memory: [expert][run of kMxRunRows rows][chunk of kMxChunkCols] of
// MxTile. What pads the rows and the columns is zero.
#pragma once

#include <cstdint>

#include "backend/quantization.h"

namespace warploom::cuda {

inline constexpr int kMxRunRows = 64;
inline constexpr int kMxChunkCols = 64;
inline constexpr int kMxChunkMultiple = 2;  // Of a row's chunks, as a stage may take two.

struct MxTile {
  uint8_t codes[kMxRunRows][kMxChunkCols / 2];
  uint8_t exponents[kMxRunRows][kMxChunkCols / kMxBlock];
};

}  // namespace warploom::cuda
