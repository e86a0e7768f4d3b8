// What all products of warploom.ops share.
#pragma once

#include "cuda/gemm.h"
#include "cuda/ops/staging.h"

namespace warploom::cuda::ops {

// a [..., K] times b [..., N, K] transposed, and the scales of both if they are in FP8.
class Operands {
 public:
  // `rows` and `groups` are the dimensions that `a` and `b` begin with.
  Operands(Call& call, const Dimensions& rows, const Dimensions& groups);

  Matrix result();
  // `spans` has none for a dense product.
  void launch(const Matrix& out, const std::optional<Tensor>& bias, const Spans& spans,
              const Transfer* transfer = nullptr);

 private:
  void read_scales(const Tensor& b, const Dimensions& groups);
  void stage_scales(Staging& staging, const Tensor& of_a, const Tensor& of_b);

  Call& call_;
  Dimensions rows_;
  Element element_;
  Matrix in_;
  PackedLinear weight_;
  std::optional<Tensor> a_scales_;
  std::optional<Tensor> b_scales_;
};

// `params` lacks where the spans go.
Spans list_spans(Call& call, Spans spans, ListSpansParams params);
// Of DeepGEMM's contiguous layout, whose sizes are M and G.
Spans contiguous_spans(Call& call, const Tensor& m_indices);

}  // namespace warploom::cuda::ops
