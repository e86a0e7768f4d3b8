// The operations that treat each row by itself.
#include "cuda/kernels/rows.h"

#include <limits>

#include "cuda/kernels/sample.h"
#include "cuda/matrices.h"
#include "cuda/ops/operations.h"
#include "cuda/ops/staging.h"

namespace warploom::cuda::ops {
namespace {

constexpr int kMaxInt = std::numeric_limits<int>::max();

void normalize(Call& call, Norm::Kind kind) {
  const Tensor x = call.tensor("x", kHalves, {"M", "K"});
  call.require_multiple("K", 8);
  call.require("K", call.size("K") <= kMaxRowWidth, fmt::format("at most {}", kMaxRowWidth));
  const Matrix in = x.matrix();
  const Tensor weight = call.tensor("weight", kFloats, {"K"});
  const std::optional<Tensor> bias = call.optional("bias", kFloats, {"K"});
  const auto epsilon = static_cast<float>(call.number("eps", 0, 1));
  const Matrix out = call.result("out", {x.element}, {"M", "K"});
  if (out.rows == 0) return;

  Staging staging(call);
  const Norm norm{kind, epsilon, staging.add(weight), staging.add(bias)};
  const int32_t* rows = staging.add_count(in.rows);
  staging.launch();
  launch_normalize(call.stream(), rows, in.rows, norm, in, out);
}

}  // namespace

void rms_norm(Call& call) { normalize(call, Norm::Kind::kRms); }
void layer_norm(Call& call) { normalize(call, Norm::Kind::kLayer); }

void quantize(Call& call) {
  const Tensor x = call.tensor("x", kHalves, {"M", "K"});
  call.require_multiple("K", kFloat8Block);
  Matrix matrix = x.matrix();
  const bool by_rows = call.integer("per_row", 0, 1) == 1;
  const int blocks = by_rows ? 1 : matrix.cols / kFloat8Block;
  matrix.codes = {Quantization::kFloat8, by_rows ? Scaling::kRows : Scaling::kBlocks,
                  call.allocate("out", Element::kFloat8, x.shape),
                  static_cast<float*>(call.allocate("scales", Element::kFloat32,
                                                    {blocks, codes_of(matrix).scale_stride}))};
  if (matrix.rows > 0) launch_quantize(call.stream(), nullptr, matrix.rows, matrix);
}

void rope(Call& call) {
  const Dimensions shape{"tokens", "heads", "head_dim"};
  const Tensor x = call.tensor("x", kHalves, shape);
  const int head_dim = call.size("head_dim");
  call.require("head_dim", head_dim == 64 || head_dim == 128, "64 or 128");
  call.require_multiple("heads", 1);
  call.set_size("head_dim / 2", head_dim / 2);
  const Matrix in = x.matrix(2);
  const Tensor positions = call.tensor("positions", kIntegers, {"tokens"});
  const Tensor frequencies = call.tensor("frequencies", {Element::kFloat32}, {"head_dim / 2"});
  const Matrix out = call.result("out", {x.element}, shape, 2);
  if (out.rows == 0) return;
  call.stream().launch(fmt::format("rotate_{}_{}", head_dim, name_of(in.dtype)),
                       {in.rows, kRotateThreads},
                       RotateParams{in.data, out.data, in.stride, out.stride, call.size("heads"),
                                    positions.numbers(), frequencies.numbers()});
}

void sample(Call& call) {
  const Tensor tensor = call.tensor("logits", {Element::kFloat32}, {"batch", "vocabulary"});
  call.require_multiple("vocabulary", 1);
  const Matrix logits = tensor.matrix();
  ListOutputsParams list{.count = logits.rows,
                         .seeds = call.tensor("seeds", kIntegers, {"batch"}).numbers(),
                         .positions = call.each("positions", kIntegers, "batch", 0, kMaxInt),
                         .temperature = call.each("temperature", kFloats, "batch", 0, 1e6),
                         .top_k = call.each("top_k", kIntegers, "batch", -1, kMaxInt),
                         .top_p = call.each("top_p", kFloats, "batch", 0, 1),
                         .min_p = call.each("min_p", kFloats, "batch", 0, 1)};
  auto* tokens = static_cast<TokenId*>(call.allocate("out", Element::kInt32, {logits.rows}));
  if (logits.rows == 0) return;

  list.step = call.scratch<DeviceStep>(1);
  list.outputs = call.scratch<StepOutput>(logits.rows);
  list.results = call.scratch<SampleResult>(logits.rows);
  call.stream().launch("list_outputs", {ceil_div(logits.rows, kOpsThreads), kOpsThreads}, list);
  call.stream().launch("sample", {logits.rows, kSampleThreads},
                       SampleParams{list.step,
                                    static_cast<float*>(logits.data),
                                    logits.stride,
                                    logits.cols,
                                    {.tokens = tokens}});
}

}  // namespace warploom::cuda::ops
