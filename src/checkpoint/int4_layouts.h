// From the words of each format (see integer_weights.h) to the rows of an Int4Source.
#pragma once

#include "backend/sources.h"
#include "checkpoint/safetensors.h"

namespace warploom {

enum class Int4Layout { kAwq, kGptq, kCompressedTensors };

// Its tensors have been checked.
struct StoredInt4 {
  Int4Layout layout = Int4Layout::kAwq;
  int rows = 0;
  int cols = 0;
  int group = 0;
  StoredTensor codes;
  StoredTensor scales;
  StoredTensor zeros;  // Without bytes if it is symmetric. Early compressed-tensors has I8 [N, G].
  int zero_offset = 0;
};

// Place i has column i, whatever that column's group, and those past the last column are unused.
Int4Source int4_as_stored(StoredInt4 stored);

}  // namespace warploom
