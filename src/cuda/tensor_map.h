// Descriptions of tensors for the copy engine, which moves them a box at a time.
#pragma once

#include "cuda/driver.h"

namespace warploom::cuda {

// Of a matrix whose rows are cut into chunks.
struct Extent {
  int rows;
  int chunks;
};

// Whether L2 fetches a neighbouring chunk with each one that it misses.
enum class Fetch : uint8_t { kAhead, kExact };

// [chunk, row, byte], in chunks of 128 bytes. A box arrives swizzled, as wgmma reads it.
CUtensorMap map_of_operand(const void* data, size_t row_bytes, Extent size, Extent box,
                           Fetch fetch = Fetch::kAhead);

// [chunk, 1, row] of floats, with `stride` of them from one chunk to the next.
CUtensorMap map_of_scales(const void* data, int stride, Extent size, Extent box);

}  // namespace warploom::cuda
