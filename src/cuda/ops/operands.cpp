#include "cuda/ops/operands.h"

#include "cuda/gpu.h"
#include "cuda/matrices.h"

namespace warploom::cuda::ops {
namespace {

// DeepGEMM's. So many rows from each multiple of it have one expert.
constexpr int kContiguousRows = 128;

Dimensions with(Dimensions first, const Dimensions& last) {
  first.insert(first.end(), last.begin(), last.end());
  return first;
}

// `scales` is [rows, blocks] or [groups, rows, blocks]. It is copied block by block.
StagedFloats by_block(const Tensor& scales, int group_floats, int line_floats) {
  const bool grouped = scales.shape.size() == 3;
  return {.from = {scales.data, scales.strides[grouped ? 1 : 0], scales.element},
          .group_floats = group_floats,
          .line_floats = line_floats,
          .lines = static_cast<int>(scales.shape.back()),
          .line_stride = scales.strides.back(),
          .groups = grouped ? static_cast<int>(scales.shape[0]) : 1,
          .group_stride = scales.strides[0]};
}

}  // namespace

Operands::Operands(Call& call, const Dimensions& rows, const Dimensions& groups)
    : call_(call), rows_(rows) {
  const Tensor a = call.tensor("a", kHalvesOrCodes, with(rows, {"K"}));
  const Tensor b = call.tensor("b", {a.element}, with(groups, {"N", "K"}));
  element_ = a.element;
  const bool has_codes = element_ == Element::kFloat8;
  call.require_multiple("K", kGemmChunkBytes / static_cast<int>(size_of(dtype_of(element_))));
  call.require_multiple("N", groups.empty() ? 8 : kScaleRunRows);
  if (!groups.empty()) call.require_multiple("G", 1);
  in_ = has_codes ? a.dense_matrix() : a.matrix();

  weight_.weight = static_cast<std::byte*>(b.dense_matrix().data);
  weight_.dtype = in_.dtype;
  weight_.inputs = weight_.stride = call.size("K");
  weight_.outputs = weight_.weight_rows = weight_.expert_rows = call.size("N");
  weight_.experts = groups.empty() ? 0 : call.size("G");
  if (has_codes) {
    read_scales(b, groups);
  } else if (call.has("a_scales") || call.has("b_scales")) {
    throw InputError("a and b take scales only in float8_e4m3fn");
  }
}

Matrix Operands::result() {
  const Elements elements = a_scales_ ? kFloats : Elements{element_, Element::kFloat32};
  return call_.result("out", elements, with(rows_, {"N"}));
}

void Operands::launch(const Matrix& out, const std::optional<Tensor>& bias, const Spans& spans,
                      const Transfer* transfer) {
  Stream& stream = call_.stream();  // Which chooses the GPU.
  if (element_ == Element::kFloat8 && !Gpu::use().kernels().has_float8()) {
    throw InputError("{} has no FP8 units; pass a and b in 16 bits", Gpu::use().description());
  }
  Staging staging(call_);
  const int max_rows = in_.rows;
  const int32_t* count = spans.list == nullptr ? staging.add_count(max_rows) : nullptr;
  weight_.bias = staging.add(bias, kGemmMaxCols);
  if (a_scales_ && b_scales_) stage_scales(staging, *a_scales_, *b_scales_);
  staging.launch();
  launch_gemm(stream, {weight_, in_, out, count, max_rows, spans, transfer});
}

void Operands::read_scales(const Tensor& b, const Dimensions& groups) {
  call_.set_size("1", 1);
  call_.set_size("K / 128", weight_.inputs / kFloat8Block);
  call_.set_size("N / 128", ceil_div(weight_.outputs, kFloat8Block));
  std::vector<int64_t> shape = b.shape;
  shape.back() = 1;
  const bool b_by_rows = call_.has_shape("b_scales", shape);
  shape.clear();
  for (const std::string_view dimension : with(rows_, {"1"}))
    shape.push_back(call_.size(dimension));
  const bool a_by_rows = b_by_rows && call_.has_shape("a_scales", shape);

  const Elements floats{Element::kFloat32};
  const Dimensions b_last = b_by_rows ? Dimensions{"N", "1"} : Dimensions{"N / 128", "K / 128"};
  b_scales_ = call_.tensor("b_scales", floats, with(groups, b_last));
  a_scales_ = call_.tensor("a_scales", floats, with(rows_, {a_by_rows ? "1" : "K / 128"}));
  weight_.quantization = Quantization::kFloat8;
  weight_.scaling = b_by_rows ? Scaling::kRows : Scaling::kBlocks;
  in_.codes = {Quantization::kFloat8, a_by_rows ? Scaling::kRows : Scaling::kBlocks, in_.data};
}

void Operands::stage_scales(Staging& staging, const Tensor& of_a, const Tensor& of_b) {
  in_.rows += kScaleSlack;
  in_.codes.scales = staging.add(by_block(of_a, call_.size("M"), codes_of(in_).scale_stride));
  if (weight_.scaling == Scaling::kRows) {
    weight_.scales =
        staging.add(by_block(of_b, weight_.outputs, weight_.stacked_rows() + kGemmMaxCols));
    return;
  }
  const auto floats_for = [](int rows) { return kRunScalesFloats * ceil_div(rows, kScaleRunRows); };
  StagedFloats runs =
      by_block(of_b, floats_for(weight_.outputs), floats_for(weight_.stacked_rows()));
  runs.repeats = floats_for(kFloat8Block);
  weight_.scales = staging.add(runs);
}

Spans list_spans(Call& call, Spans spans, ListSpansParams params) {
  params.span_rows = spans.rows;
  params.spans =
      call.scratch<Span>(size_t{1} * params.runs * ceil_div(params.run_rows, spans.rows));
  params.counts = call.scratch<SpanCounts>(1);
  call.stream().launch("list_spans", {1, kOpsThreads}, params);
  spans.list = params.spans;
  spans.counts = params.counts;
  return spans;
}

Spans contiguous_spans(Call& call, const Tensor& m_indices) {
  const int runs = ceil_div(call.size("M"), kContiguousRows);
  return list_spans(call, {.rows = kContiguousRows, .expected = runs},
                    {.runs = runs,
                     .run_rows = kContiguousRows,
                     .rows = call.size("M"),
                     .experts = call.size("G"),
                     .row_experts = m_indices.numbers()});
}

}  // namespace warploom::cuda::ops
