#include "gemm.h"

#include "checkpoint/noise.h"
#include "cuda/experts.h"
#include "cuda/matrices.h"
#include "timing.h"

namespace warploom::cuda {

GemmBench::GemmBench(const Projection& projection, Scaling scaling, int max_rows) {
  const DType dtype = bench_dtype();
  const auto& [name, weight_rows, inputs, writer, gated, experts, mxfp4] = projection;
  const bool float8 = scaling != Scaling::kNone;
  LinearSource source{.weight = float8 ? float8_noise_matrix(name, weight_rows, inputs, scaling)
                                       : noise_matrix(name, weight_rows, inputs),
                      .activation = gated ? Activation::kSilu : Activation::kNone,
                      .gated = gated,
                      .quantization = float8 ? Quantization::kFloat8 : Quantization::kNone};
  if (mxfp4) {
    source.weight = mx_noise_matrix(name, weight_rows, inputs);
    source.quantization = Quantization::kMxFloat4;
  }
  WeightLoader loader(dtype, 16, memory_, memory_);
  while (weights_.size() < 2 || static_cast<double>(weights_.size()) * weight_bytes() < 2e8) {
    weights_.push_back(experts > 0 ? loader.load_experts(std::vector(experts, source))
                                   : loader.load(source));
  }

  spans_ = allocate_device(sizeof(Span) * max_rows);
  max_rows = routed_rows({experts, 1}, max_rows);
  const int outputs = weights_[0].outputs;
  in_ = {loader.load({noise_matrix("x", max_rows, inputs)}).weight, dtype, max_rows, inputs,
         inputs};
  out_ = {memory_.allocate(size_of(dtype) * max_rows * outputs), dtype, max_rows, outputs, outputs};
  if (!float8 || !Gpu::use().kernels().has_float8()) return;
  add_codes(in_, input_scaling(weights_[0], writer));
  launch_quantize(stream_, nullptr, max_rows, in_);
  if (gated) add_codes(out_, Scaling::kBlocks);
}

void GemmBench::add_codes(Matrix& matrix, Scaling scaling) {
  std::byte* codes = memory_.allocate(code_count(matrix));
  std::byte* scales = memory_.allocate(sizeof(float) * scale_count(matrix));
  matrix.codes = {Quantization::kFloat8, scaling, codes, reinterpret_cast<float*>(scales)};
}

double GemmBench::weight_bytes() const {
  const PackedLinear& weight = weights_[0];
  const double bytes = weight.quantization == Quantization::kMxFloat4
                           ? 0.5 + 1.0 / kMxBlock
                           : static_cast<double>(size_of(weight.dtype));
  return bytes * std::max(weight.experts, 1) * weight.weight_rows * weight.inputs;
}

Product GemmBench::product(const PackedLinear& weight, int rows) const {
  const auto* counts = reinterpret_cast<const SpanCounts*>(counts_.get());
  if (weight.experts == 0) return {weight, in_, out_, &counts->end_row, rows};
  Spans spans = plan_spans(weight.experts, rows, weight.quantization == Quantization::kMxFloat4);
  spans.list = reinterpret_cast<const Span*>(spans_.get());
  spans.counts = counts;
  spans.are_settled = true;
  return {weight, in_, out_, &counts->end_row, routed_rows({weight.experts, 1}, rows), spans};
}

void GemmBench::upload_rows(int rows) {
  const int experts = weights_[0].experts;
  const int span_rows = product(weights_[0], rows).spans.rows;
  std::vector<Span> spans;
  for (int expert = 0; expert < experts; ++expert) {
    const int first = expert * round_up(rows / experts, kSpanAlignment);
    const int end = first + rows / experts;
    for (int row = first; row < end; row += span_rows) {
      spans.push_back({expert, row, std::min(row + span_rows, end)});
    }
  }
  const SpanCounts counts{static_cast<int>(spans.size()),
                          experts > 0 ? spans.back().end_row : rows};
  stream_.upload(counts_.get(), &counts, sizeof(counts));
  if (experts > 0) stream_.upload(spans_.get(), spans.data(), sizeof(Span) * spans.size());
}

double GemmBench::seconds(int rows) {
  return seconds(rows, [](Stream& stream, const Product& it) { launch_gemm(stream, it); });
}

double GemmBench::seconds(int rows, const std::function<void(Stream&, Product)>& launch) {
  // About a millisecond and a half of them, which hides the start of the graph.
  const double fastest = std::max(weight_bytes() / 3e12, operations(rows) / 1.5e15);
  const int launches = std::max(2, static_cast<int>(1.5e-3 / fastest));
  upload_rows(rows);
  const Graph graph = stream_.capture([&] {
    for (int i = 0; i < launches; ++i) {
      launch(stream_, product(weights_[i % weights_.size()], rows));
    }
  });
  return median_seconds(3, stream_, graph) / launches;
}

}  // namespace warploom::cuda
