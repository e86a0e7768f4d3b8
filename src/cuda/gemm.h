// Launching a product.
#pragma once

#include "cuda/gemm_plan.h"
#include "cuda/stream.h"
#include "cuda/weights.h"

namespace warploom::cuda {

struct Product {
  const PackedLinear& weight;
  const Matrix& in;
  const Matrix& out;
  const int32_t* rows;  // In device memory.
  int max_rows;

  GemmShape shape() const;
};

// If `out` has codes that the product cannot write, a second kernel makes them.
void launch_gemm(Stream& stream, const Product& product, const GemmPlan& plan);

}  // namespace warploom::cuda
