#include "layers/packer.h"

#include <algorithm>
#include <memory>
#include <utility>
#include <vector>

namespace warploom {
namespace {

using Parts = std::shared_ptr<const std::vector<MatrixSource>>;

// Calls read(part, its first row, rows, how many values come before them) across the stacked rows.
template <typename Read>
void read_parts(const Parts& parts, int first_row, int rows, const Read& read) {
  int part_start = 0;
  for (const MatrixSource& part : *parts) {
    const int begin = std::max(first_row, part_start);
    const int end = std::min(first_row + rows, part_start + part.rows);
    if (begin < end) {
      read(part, begin - part_start, end - begin, size_t{1} * part.cols * (begin - first_row));
    }
    part_start += part.rows;
  }
}

// Stored codes are kept only if all parts are scaled alike.
MatrixSource stack_rows(std::vector<MatrixSource> sources) {
  const Parts parts = std::make_shared<const std::vector<MatrixSource>>(std::move(sources));
  MatrixSource stacked{.cols = parts->front().cols, .scaling = parts->front().scaling};
  for (const MatrixSource& part : *parts) {
    const bool splits_a_run = part.scaling == Scaling::kBlocks && stacked.rows % kScaleRunRows != 0;
    if (part.scaling != stacked.scaling || splits_a_run) stacked.scaling = Scaling::kNone;
    stacked.rows += part.rows;
  }
  stacked.scale = [parts](int row, int block) {
    auto part = parts->begin();
    for (; row >= part->rows; ++part) row -= part->rows;
    return part->scale(row, block);
  };
  stacked.read = [parts](int first_row, int rows, DType dtype, void* out) {
    read_parts(parts, first_row, rows, [&](const auto& part, int first, int count, size_t done) {
      part.read(first, count, dtype, static_cast<std::byte*>(out) + done * size_of(dtype));
    });
  };
  if (std::ranges::all_of(*parts, [](const auto& part) { return bool{part.read_mx}; })) {
    stacked.read_mx = [parts](int first_row, int rows, uint8_t* codes, uint8_t* exponents) {
      read_parts(parts, first_row, rows, [&](const auto& part, int first, int count, size_t done) {
        part.read_mx(first, count, codes + done / 2, exponents + done / kMxBlock);
      });
    };
  }
  return stacked;
}

Quantization as_stored(const MatrixSource& weight) {
  return weight.scaling == Scaling::kNone ? Quantization::kNone : Quantization::kFloat8;
}

}  // namespace

const Linear& Packer::embedding(const TensorSpec& tensor) const {
  return backend_.pack({.weight = checkpoint_.matrix(tensor)});
}

const Linear& Packer::router(const ProjectionSpec& projection) const {
  LinearSource source = source_of({&projection, 1});
  source.quantization = Quantization::kNone;
  return backend_.pack(source);
}

const Expansion& Packer::expansion(const TensorSpec& tensor) const {
  return backend_.pack_expansion(checkpoint_.matrix(tensor));
}

const float* Packer::floats(const std::optional<TensorSpec>& tensor) const {
  return tensor ? backend_.pack_floats(checkpoint_.floats(*tensor)) : nullptr;
}

Norm Packer::norm(const std::optional<NormSpec>& spec) const {
  if (!spec) return {};
  return {spec->kind, spec->epsilon, floats(spec->weight), floats(spec->bias)};
}

const Linear& Packer::head(const TensorSpec& tensor, bool tied) const {
  LinearSource source{.weight = checkpoint_.matrix(tensor)};
  if (!tied) source.quantization = as_stored(source.weight);
  if (quantization_ == Quantization::kInt8) source.quantization = quantization_;
  return backend_.pack(source);
}

const Linear& Packer::stack(std::span<const ProjectionSpec> parts) const {
  return backend_.pack(source_of(parts));
}

const Linear& Packer::ending(const ProjectionSpec& projection) const {
  LinearSource source = source_of({&projection, 1});
  source.adds = true;
  return backend_.pack(source);
}

const Linear& Packer::up(const MlpSpec& mlp) const { return backend_.pack(up_source(mlp)); }

const Linear& Packer::experts_up(std::span<const MlpSpec> mlps) const {
  std::vector<LinearSource> sources;
  for (const MlpSpec& mlp : mlps) sources.push_back(up_source(mlp));
  return experts(sources);
}

const Linear& Packer::experts_down(std::span<const MlpSpec> mlps) const {
  std::vector<LinearSource> sources;
  for (const MlpSpec& mlp : mlps) sources.push_back(source_of({&mlp.down, 1}));
  return experts(sources);
}

Quantization Packer::held_as(const MatrixSource& weight) const {
  if (weight.read_mx) return Quantization::kMxFloat4;
  return quantization_ == Quantization::kNone ? as_stored(weight) : quantization_;
}

// Beside parts with a bias, those without get zeros.
LinearSource Packer::source_of(std::span<const ProjectionSpec> parts) const {
  const bool has_bias = std::ranges::any_of(parts, [](const auto& it) { return bool{it.bias}; });
  std::vector<MatrixSource> weights;
  std::vector<float> bias;
  for (const ProjectionSpec& part : parts) {
    weights.push_back(checkpoint_.matrix(part.weight));
    if (!has_bias) continue;
    const std::vector<float> values =
        part.bias ? checkpoint_.floats(*part.bias) : std::vector<float>(part.weight.rows);
    bias.insert(bias.end(), values.begin(), values.end());
  }
  LinearSource source{stack_rows(std::move(weights)), std::move(bias)};
  source.quantization = held_as(source.weight);
  return source;
}

LinearSource Packer::up_source(const MlpSpec& mlp) const {
  LinearSource source = source_of(mlp.gate ? std::vector{*mlp.gate, mlp.up} : std::vector{mlp.up});
  source.activation = mlp.activation;
  source.gated = mlp.gate.has_value();
  return source;
}

// As in a stack, stored codes are kept only if all experts are scaled alike.
const Linear& Packer::experts(std::span<LinearSource> sources) const {
  const Scaling first = sources.front().weight.scaling;
  if (std::ranges::any_of(sources, [&](const auto& it) { return it.weight.scaling != first; })) {
    for (LinearSource& source : sources) {
      source.weight.scaling = Scaling::kNone;
      source.quantization = held_as(source.weight);
    }
  }
  return backend_.pack_experts(sources);
}

}  // namespace warploom
