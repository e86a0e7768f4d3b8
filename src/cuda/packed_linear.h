#pragma once

#include "backend/backend.h"

namespace warploom::cuda {

// A Linear in the layout of kernels/gemm.h. Unless gated, that is the checkpoint's own order. It
// owns none of the device memory that it points to.
struct PackedLinear : Linear {
  DType dtype = DType::kBFloat16;  // As the tensor cores read it.
  int weight_rows = 0;
  int stride = 0;  // Elements from one row to the next.
  Activation activation = Activation::kNone;
  bool gated = false;
  bool adds = false;
  // With Quantization::kMxFloat4, as in kernels/mxfp4.h; with integers, kernels/integer_gemm.h.
  std::byte* weight = nullptr;
  float* bias = nullptr;    // May be null.
  float* scales = nullptr;  // By `scaling`: null, one for each row, or [chunks, runs] of RunScales.

  // If not 0, so many weights of `weight_rows` follow each other, `expert_rows` apart.
  int experts = 0;
  int expert_rows = 0;

  // If not 0, each head has so many of the weight rows, and reads its `inputs` from its own
  // columns of x, which begin `head_stride` apart.
  int head_rows = 0;
  int head_stride = 0;

  int adapted_layer = -1;  // Its place among the LayerChanges, if it has one.

  int32_t* order = nullptr;       // If it reorders: as in PrepareInputsParams.
  std::byte* prepared = nullptr;  // Scratch of `prepared_bytes`, which other weights share.
  // If both are integers without experts: the one packed next, which is likely to run next.
  const PackedLinear* next = nullptr;

  bool has_integers() const {
    return quantization == Quantization::kInt4 || quantization == Quantization::kInt8;
  }
  int stacked_rows() const { return experts > 0 ? experts * expert_rows : weight_rows; }
};

}  // namespace warploom::cuda
