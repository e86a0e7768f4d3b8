// Integer weights on the host, in the layout of kernels/integer_gemm.h.
#pragma once

#include <span>
#include <vector>

#include "cuda/kernels/integer_gemm.h"
#include "cuda/packed_linear.h"

namespace warploom::cuda {

IntegerLayout integer_layout(const Linear& weight);

// Writes the rows that the source gives into whole `runs`, and leaves the others' bytes alone.
void write_integer_runs(const LinearSource& source, const PackedLinear& packed, int first_run,
                        std::span<std::byte> runs);

}  // namespace warploom::cuda
