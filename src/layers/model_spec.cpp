#include "layers/model_spec.h"

namespace warploom {

std::vector<TensorSpec> tensors_of(const ModelSpec& model) {
  std::vector<TensorSpec> tensors = {model.token_embedding};
  const auto add = [&](const auto& module) {
    tensors.push_back(module.weight);
    if (module.bias) tensors.push_back(*module.bias);
  };
  if (model.position_embedding) tensors.push_back(*model.position_embedding);
  for (const LayerSpec& layer : model.layers) {
    add(layer.attention_norm);
    for (const ProjectionSpec& part : layer.attention.qkv) add(part);
    if (layer.attention.query_norm) add(*layer.attention.query_norm);
    if (layer.attention.key_norm) add(*layer.attention.key_norm);
    add(layer.attention.output);
    add(layer.mlp_norm);
    if (layer.mlp.gate) add(*layer.mlp.gate);
    add(layer.mlp.up);
    add(layer.mlp.down);
  }
  add(model.final_norm);
  if (!model.tied) tensors.push_back(model.head);
  return tensors;
}

TensorSpec WeightPath::matrix(int rows, int cols) const {
  return {name_ + ".weight", TensorSpec::Kind::kMatrix, rows, cols};
}

TensorSpec WeightPath::bias(int width) const {
  return {name_ + ".bias", TensorSpec::Kind::kBias, 1, width};
}

ProjectionSpec WeightPath::projection(int outputs, int inputs, bool has_bias) const {
  return {matrix(outputs, inputs), has_bias ? std::optional(bias(outputs)) : std::nullopt};
}

NormSpec WeightPath::rms_norm(int width, float epsilon) const {
  return {Norm::Kind::kRms, epsilon, {name_ + ".weight", TensorSpec::Kind::kScale, 1, width}};
}

NormSpec WeightPath::layer_norm(int width, float epsilon) const {
  return {Norm::Kind::kLayer, epsilon, rms_norm(width, epsilon).weight, bias(width)};
}

}  // namespace warploom
