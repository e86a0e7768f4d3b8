#include "gemm.h"

#include "checkpoint/noise.h"
#include "cuda/matrices.h"
#include "timing.h"

namespace warploom::cuda {

GemmBench::GemmBench(const Projection& projection, Scaling scaling, int max_rows) {
  constexpr DType kDType = DType::kBFloat16;
  const auto& [name, weight_rows, inputs, writer, gated] = projection;
  const bool float8 = scaling != Scaling::kNone;
  const LinearSource source{.weight = float8
                                          ? float8_noise_matrix(name, weight_rows, inputs, scaling)
                                          : noise_matrix(name, weight_rows, inputs),
                            .activation = gated ? Activation::kSilu : Activation::kNone,
                            .gated = gated,
                            .quantization = float8 ? Quantization::kFloat8 : Quantization::kNone};
  WeightLoader loader(kDType, 16, memory_);
  while (weights_.size() < 2 || static_cast<double>(weights_.size()) * weight_bytes() < 2e8) {
    weights_.push_back(loader.load(source));
  }

  const int outputs = weights_[0].outputs;
  in_ = {loader.load({noise_matrix("x", max_rows, inputs)}).weight, kDType, max_rows, inputs, inputs};
  memory_.push_back(allocate_device(size_of(kDType) * max_rows * outputs));
  out_ = {memory_.back().get(), kDType, max_rows, outputs, outputs};
  if (!float8) return;
  add_codes(in_, input_scaling(weights_[0], writer));
  launch_quantize(stream_, nullptr, max_rows, in_);
  if (gated) add_codes(out_, Scaling::kBlocks);
}

void GemmBench::add_codes(Matrix& matrix, Scaling scaling) {
  std::byte* codes = memory_.emplace_back(allocate_device(code_count(matrix))).get();
  std::byte* scales =
      memory_.emplace_back(allocate_device(sizeof(float) * scale_count(matrix))).get();
  matrix.codes = {Quantization::kFloat8, scaling, codes, reinterpret_cast<float*>(scales)};
}

double GemmBench::weight_bytes() const {
  const PackedLinear& weight = weights_[0];
  return static_cast<double>(size_of(weight.dtype) * weight.weight_rows * weight.inputs);
}

double GemmBench::seconds(int rows, const GemmPlan& plan) {
  // About a millisecond and a half of them, which hides the start of the graph.
  const double fastest = std::max(weight_bytes() / 3e12, operations(rows) / 1.5e15);
  const int launches = std::max(2, static_cast<int>(1.5e-3 / fastest));
  stream_.upload(rows_.get(), &rows, sizeof(rows));
  const Graph graph = stream_.capture([&] {
    for (int i = 0; i < launches; ++i) {
      launch_gemm(stream_, product(weights_[i % weights_.size()], rows), plan);
    }
  });
  return median_seconds(3, stream_, graph) / launches;
}

}  // namespace warploom::cuda
