// A product, as every kind of launcher takes it.
#pragma once

#include "cuda/gemm_plan.h"
#include "cuda/packed_linear.h"

namespace warploom::cuda {

// The rows of a product with experts.
struct Spans {
  const Span* list = nullptr;  // In device memory, as are the counts.
  const SpanCounts* counts = nullptr;
  int rows = 0;              // The most in one.
  int expected = 0;          // How many. Only speed depends on it.
  bool are_settled = false;  // As in GemmStack.
};

// What adapters add, while the kernel ahead still computes it.
struct Changes {
  const uint16_t* values = nullptr;  // As in GemmParams.
  int shared_bytes = 0;              // That its blocks take of a multiprocessor.
};

struct Product {
  const PackedLinear& weight;
  const Matrix& in;
  const Matrix& out;
  const int32_t* rows;  // In device memory.
  int max_rows;
  Spans spans{};
  const Transfer* transfer = nullptr;  // Of `in` or of `out`, while it runs.
  Changes changes{};

  GemmShape shape() const;
};

// What does not depend on the kind of weights, nor on the plan.
GemmParams common_params(const Product& product);
// For so many blocks, each of which loads `step_bytes` of weights in a step.
Handover handover_of(const GemmShape& shape, int blocks, int step_bytes);

}  // namespace warploom::cuda
