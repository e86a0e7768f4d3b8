// One layer's change, in the layout of kernels/low_rank.h.
#pragma once

#include <vector>

#include "cuda/kernels/low_rank.h"
#include "cuda/packed_linear.h"

namespace warploom::cuda {

int low_rank_steps(const PackedLinear& weight);
// For so many parts of that rank.
size_t change_bytes(const PackedLinear& weight, int parts, int rank);

// Appends `down` and `up` to `image`. Throws InputError for parts that the kernel cannot take.
LayerChange append_change(const PackedLinear& weight, LowRank change, DType dtype,
                          std::vector<std::byte>& image);

}  // namespace warploom::cuda
