#include "layers/blocks.h"

#include <algorithm>
#include <cmath>
#include <utility>
#include <vector>

namespace warploom {
namespace {

// Stored codes are kept only if all parts are scaled alike.
MatrixSource stack_rows(std::vector<MatrixSource> parts) {
  MatrixSource stacked{.cols = parts.front().cols, .scaling = parts.front().scaling};
  for (const MatrixSource& part : parts) {
    const bool splits_a_run = part.scaling == Scaling::kBlocks && stacked.rows % kScaleRunRows != 0;
    if (part.scaling != stacked.scaling || splits_a_run) stacked.scaling = Scaling::kNone;
    stacked.rows += part.rows;
  }
  stacked.scale = [parts](int row, int block) {
    auto part = parts.begin();
    for (; row >= part->rows; ++part) row -= part->rows;
    return part->scale(row, block);
  };
  stacked.read = [sources = std::move(parts)](int first_row, int rows, DType dtype, void* out) {
    int part_start = 0;
    for (const MatrixSource& part : sources) {
      const int begin = std::max(first_row, part_start);
      const int end = std::min(first_row + rows, part_start + part.rows);
      if (begin < end) {
        const size_t offset = size_of(dtype) * part.cols * (begin - first_row);
        part.read(begin - part_start, end - begin, dtype, static_cast<std::byte*>(out) + offset);
      }
      part_start += part.rows;
    }
  };
  return stacked;
}

Quantization as_stored(const MatrixSource& weight) {
  return weight.scaling == Scaling::kNone ? Quantization::kNone : Quantization::kFloat8;
}

}  // namespace

const Linear& Packer::embedding(const TensorSpec& tensor) const {
  return backend_.pack({.weight = checkpoint_.matrix(tensor)});
}

const Linear& Packer::head(const TensorSpec& tensor, bool tied) const {
  LinearSource source{.weight = checkpoint_.matrix(tensor)};
  if (!tied) source.quantization = as_stored(source.weight);
  if (quantization_ == Quantization::kInt8) source.quantization = quantization_;
  return backend_.pack(source);
}

LinearSource Packer::source_of(std::span<const ProjectionSpec> parts) const {
  std::vector<MatrixSource> weights;
  std::vector<float> bias;
  for (const ProjectionSpec& part : parts) {
    weights.push_back(checkpoint_.matrix(part.weight));
    if (!part.bias) continue;
    const std::vector<float> values = checkpoint_.floats(*part.bias);
    bias.insert(bias.end(), values.begin(), values.end());
  }
  LinearSource source{stack_rows(std::move(weights)), std::move(bias)};
  source.quantization =
      quantization_ == Quantization::kNone ? as_stored(source.weight) : quantization_;
  return source;
}

const Linear& Packer::stack(std::span<const ProjectionSpec> parts, Activation activation,
                            bool gated) const {
  LinearSource source = source_of(parts);
  source.activation = activation;
  source.gated = gated;
  return backend_.pack(source);
}

const Linear& Packer::ending(const ProjectionSpec& projection) const {
  LinearSource source = source_of({&projection, 1});
  source.adds = true;
  return backend_.pack(source);
}

Norm Packer::norm(const std::optional<NormSpec>& spec) const {
  if (!spec) return {};
  Norm norm{spec->kind, spec->epsilon, backend_.pack_floats(checkpoint_.floats(spec->weight))};
  if (spec->bias) norm.bias = backend_.pack_floats(checkpoint_.floats(*spec->bias));
  return norm;
}

Activations::Activations(const ModelSpec& model, Backend& backend) {
  const ModelShape& shape = model.shape;
  const auto allocate = [&](int cols, Role role) {
    return backend.allocate(Rows::kTokens, cols, role);
  };
  residual = allocate(shape.hidden, Role::kHidden);
  normed = allocate(shape.hidden, Role::kLinearInput);
  qkv = allocate((shape.query_heads + 2 * shape.kv_heads) * shape.head_dim, Role::kHidden);
  attended = allocate(shape.query_heads * shape.head_dim, Role::kLinearInput);
  expanded = allocate(shape.mlp_width, Role::kLinearInput);
  if (model.rope) angles = allocate(shape.head_dim, Role::kFloat32);
}

AttentionBlock::AttentionBlock(const AttentionSpec& spec, const ModelShape& shape, int layer,
                               const Packer& packer, const Activations& activations)
    : qkv_(packer.stack(spec.qkv)),
      attention_{.layer = layer,
                 .scale = static_cast<float>(1 / std::sqrt(shape.head_dim)),
                 .window = spec.window,
                 .query_norm = packer.norm(spec.query_norm),
                 .key_norm = packer.norm(spec.key_norm)},
      output_(packer.ending(spec.output)),
      normed_(packer.input_for(qkv_, activations.normed, Writer::kNorm)),
      attended_(packer.input_for(output_, activations.attended, Writer::kAttention)) {}

void AttentionBlock::forward(Backend& backend, const Activations& activations) const {
  const Matrix* angles = activations.angles ? &*activations.angles : nullptr;
  backend.linear(Rows::kTokens, qkv_, normed_, activations.qkv);
  backend.attention(attention_, activations.qkv, angles, attended_);
  backend.linear(Rows::kTokens, output_, attended_, activations.residual);
}

MlpBlock::MlpBlock(const MlpSpec& spec, const Packer& packer, const Activations& activations)
    : up_(packer.stack(spec.gate ? std::vector{*spec.gate, spec.up} : std::vector{spec.up},
                       spec.activation, spec.gate.has_value())),
      down_(packer.ending(spec.down)),
      normed_(packer.input_for(up_, activations.normed, Writer::kNorm)),
      expanded_(packer.input_for(down_, activations.expanded, Writer::kLinear)) {}

void MlpBlock::forward(Backend& backend, Rows rows, const Matrix& residual) const {
  backend.linear(rows, up_, normed_, expanded_);
  backend.linear(rows, down_, expanded_, residual);
}

}  // namespace warploom
