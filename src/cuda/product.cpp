#include "cuda/product.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "cuda/gpu.h"
#include "cuda/matrices.h"

namespace warploom::cuda {
namespace {

Stack stack_of(const PackedLinear& weight) {
  if (weight.experts == 0) return Stack::kOne;
  return weight.quantization == Quantization::kMxFloat4 ? Stack::kMxExperts : Stack::kExperts;
}

GemmOutput output_of(const Product& product) {
  if (product.shape().writes_codes) return GemmOutput::kCodes;
  if (product.out.dtype == DType::kFloat32) return GemmOutput::kFloat32;
  return product.out.dtype == DType::kFloat16 ? GemmOutput::kFloat16 : GemmOutput::kBFloat16;
}

}  // namespace

Handover handover_of(const GemmShape& shape, int blocks, int step_bytes) {
  constexpr int kMostRows = 32;
  constexpr double kLeadSeconds = 4e-6;
  const Gpu& gpu = Gpu::use();
  if (shape.max_rows > kMostRows || blocks > gpu.multiprocessors()) return {};
  const double step_seconds = 1.0 * blocks * step_bytes / gpu.memory_bytes_s();
  return {static_cast<int>(std::ceil(kLeadSeconds / step_seconds)),
          static_cast<int>(step_seconds * 1e9), true};
}

GemmParams common_params(const Product& product) {
  const auto& [weight, in, out, rows, max_rows, spans, transfer, changes] = product;
  GemmParams params{.rows = weight.experts > 0 ? &spans.counts->spans : rows,
                    .bias = weight.bias,
                    .out = out.data,
                    .codes = codes_of(out),
                    .out_stride = out.stride,
                    .weight_rows = weight.weight_rows,
                    .outputs = weight.outputs,
                    .output = output_of(product),
                    .gated = weight.gated,
                    .adds = weight.adds,
                    .stack = {.spans = spans.list,
                              .expert_rows = weight.expert_rows,
                              .mx_runs = weight.stacked_rows() / kMxRunRows,
                              .mx = reinterpret_cast<const MxTile*>(weight.weight),
                              .spans_are_settled = spans.are_settled,
                              .clamps = weight.activation == Activation::kClampedSwiglu},
                    .changes = changes.values};
  if (weight.activation == Activation::kClampedSwiglu) params.linear = kSwigluSlope;
  if (weight.activation == Activation::kSilu) params.linear = 1;
  if (weight.activation == Activation::kGeluTanh) {
    params.linear = 2 * std::numbers::sqrt2_v<float> * std::numbers::inv_sqrtpi_v<float>;
    params.cubic = 0.044715F * params.linear;
  }
  return params;
}

GemmShape Product::shape() const {
  const bool has_experts = weight.experts > 0;
  return {has_experts ? spans.rows : max_rows,
          weight.weight_rows,
          weight.inputs,
          in.codes.scaling,
          weight.scaling == Scaling::kBlocks,
          out.codes.data != nullptr && weight.gated && weight.dtype == DType::kFloat8,
          weight.head_rows,
          stack_of(weight),
          has_experts ? spans.expected : 1,
          has_experts ? std::max(1, spans.expected / weight.experts) : 1,
          transfer != nullptr,
          changes.shared_bytes};
}

}  // namespace warploom::cuda
