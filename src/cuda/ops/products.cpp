// Dense and grouped products, with DeepGEMM's layouts.
#include <algorithm>

#include "cuda/experts.h"
#include "cuda/ops/operands.h"
#include "cuda/ops/operations.h"

namespace warploom::cuda::ops {

void gemm(Call& call) {
  Operands operands(call, {"M"}, {});
  const std::optional<Tensor> bias = call.optional("bias", kFloats, {"N"});
  const Matrix out = operands.result();
  if (out.rows > 0) operands.launch(out, bias, {});
}

void grouped_gemm_contiguous(Call& call) {
  Operands operands(call, {"M"}, {"G"});
  const Tensor indices = call.tensor("m_indices", kIntegers, {"M"});
  const Matrix out = operands.result();
  if (out.rows > 0) operands.launch(out, {}, contiguous_spans(call, indices));
}

void grouped_gemm_masked(Call& call) {
  Operands operands(call, {"G", "M"}, {"G"});
  call.require_multiple("M", kSpanAlignment);
  const int experts = call.size("G");
  const Tensor counts = call.tensor("masked_m", kIntegers, {"G"});
  const int expected = std::clamp(call.integer("expected_m", 0, kMaxRows), 1, call.size("M"));
  const Matrix out = operands.result();
  operands.launch(out, {},
                  list_spans(call, plan_spans(experts, experts * expected, false),
                             {.runs = experts,
                              .run_rows = call.size("M"),
                              .rows = out.rows,
                              .experts = experts,
                              .run_counts = counts.numbers()}));
}

}  // namespace warploom::cuda::ops
