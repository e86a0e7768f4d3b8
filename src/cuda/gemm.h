// Launching a product.
#pragma once

#include "cuda/product.h"
#include "cuda/stream.h"

namespace warploom::cuda {

// If `out` has codes that the product cannot write, a second kernel makes them.
void launch_gemm(Stream& stream, const Product& product);
void launch_gemm(Stream& stream, const Product& product, const GemmPlan& plan);

}  // namespace warploom::cuda
