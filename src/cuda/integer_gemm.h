// Launching a product whose weights are integers.
#pragma once

#include "cuda/kernels/integer_gemm.h"
#include "cuda/product.h"
#include "cuda/stream.h"

namespace warploom::cuda {

// For x of so many rows, once it is reordered or quantized. 0 if it is read as it is.
size_t prepared_bytes(const Linear& weight, int rows);

void launch_integer_gemm(Stream& stream, const Product& product);

// What does not depend on the plan.
IntegerGemmParams integer_params(const Product& product);

// x as a product reads it.
struct ProductInput {
  const std::byte* data;
  int rows;
  int stride_bytes;
  int chunks;  // Of a row.
};

// Launches `prepare_inputs` if the weight needs it, and then sets the `row_scales`.
ProductInput launch_input(Stream& stream, const Product& product, GemmParams& params);

}  // namespace warploom::cuda
