// The shapes and sizes of weights on the GPU. Nothing here needs one, or reads a value.
#pragma once

#include <array>
#include <span>

#include "cuda/packed_linear.h"

namespace warploom::cuda {

inline constexpr size_t kLoaderBufferBytes = 2 << 20;  // It bounds a weight's width.

// Without memory. Both throw InputError for a shape that the kernels cannot take.
PackedLinear layout_of(const LinearSource& source, DType dtype);
PackedLinear layout_of_experts(std::span<const LinearSource> sources, DType dtype);

inline int halves_of(const LinearSource& source) { return source.gated ? 2 : 1; }
bool has_bias(std::span<const LinearSource> sources);

int rows_apart(const PackedLinear& packed);  // From one source's packed rows to the next's.
int mx_chunks(int cols);
size_t bytes_of_run(const PackedLinear& packed);  // Of a weight in MXFP4 or integers.

// A weight's allocations. Those that it does not have are 0, but for the bias.
size_t matrix_bytes(const PackedLinear& packed);
size_t scale_floats(const PackedLinear& packed);
size_t row_floats(const PackedLinear& packed);  // Of a bias.
size_t order_bytes(const PackedLinear& packed);
// All four, in bytes.
std::array<size_t, 4> allocations_of(const PackedLinear& packed, bool biased);

}  // namespace warploom::cuda
