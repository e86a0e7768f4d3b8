#include "layers/blocks.h"

#include <algorithm>
#include <cmath>
#include <utility>
#include <vector>

namespace warploom {
namespace {

MatrixSource stack_rows(std::vector<MatrixSource> parts) {
  MatrixSource stacked{.cols = parts.front().cols};
  for (const MatrixSource& part : parts) stacked.rows += part.rows;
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

}  // namespace

const Linear& Packer::matrix(const TensorSpec& tensor) const {
  return backend_.pack({.weight = checkpoint_.matrix(tensor)});
}

const Linear& Packer::stack(std::span<const ProjectionSpec> parts, Activation activation,
                            bool gated) const {
  std::vector<MatrixSource> weights;
  std::vector<float> bias;
  for (const ProjectionSpec& part : parts) {
    weights.push_back(checkpoint_.matrix(part.weight));
    if (!part.bias) continue;
    const std::vector<float> values = checkpoint_.floats(*part.bias);
    bias.insert(bias.end(), values.begin(), values.end());
  }
  return backend_.pack({stack_rows(std::move(weights)), std::move(bias), activation, gated});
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
  branch = allocate(shape.hidden, Role::kHidden);
  qkv = allocate((shape.query_heads + 2 * shape.kv_heads) * shape.head_dim, Role::kHidden);
  attended = allocate(shape.query_heads * shape.head_dim, Role::kLinearInput);
  expanded = allocate(shape.mlp_width, Role::kLinearInput);
  if (model.rope) angles = allocate(shape.head_dim, Role::kFloat32);
}

AttentionBlock::AttentionBlock(const AttentionSpec& spec, const ModelShape& shape, int layer,
                               const Packer& packer)
    : qkv_(packer.stack(spec.qkv)),
      attention_{.layer = layer,
                 .scale = static_cast<float>(1 / std::sqrt(shape.head_dim)),
                 .window = spec.window,
                 .query_norm = packer.norm(spec.query_norm),
                 .key_norm = packer.norm(spec.key_norm)},
      output_(packer.stack({&spec.output, 1})) {}

void AttentionBlock::forward(Backend& backend, const Activations& activations) const {
  const Matrix* angles = activations.angles ? &*activations.angles : nullptr;
  backend.linear(Rows::kTokens, qkv_, activations.normed, activations.qkv);
  backend.attention(attention_, activations.qkv, angles, activations.attended);
  backend.linear(Rows::kTokens, output_, activations.attended, activations.branch);
}

MlpBlock::MlpBlock(const MlpSpec& spec, const Packer& packer)
    : up_(packer.stack(spec.gate ? std::vector{*spec.gate, spec.up} : std::vector{spec.up},
                       spec.activation, spec.gate.has_value())),
      down_(packer.stack({&spec.down, 1})) {}

void MlpBlock::forward(Backend& backend, const Activations& activations) const {
  backend.linear(Rows::kTokens, up_, activations.normed, activations.expanded);
  backend.linear(Rows::kTokens, down_, activations.expanded, activations.branch);
}

}  // namespace warploom
