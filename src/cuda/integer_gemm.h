// Launching a product whose weights are integers.
#pragma once

#include "cuda/gemm.h"

namespace warploom::cuda {

// For x of so many rows, once it is reordered or quantized. 0 if it is read as it is.
size_t prepared_bytes(const Linear& weight, int rows);

void launch_integer_gemm(Stream& stream, const Product& product);

}  // namespace warploom::cuda
