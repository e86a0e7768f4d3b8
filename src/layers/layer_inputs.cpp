#include "layers/layer_inputs.h"

#include <cmath>
#include <numbers>

namespace warploom {

LayerInputs::LayerInputs(const ModelSpec& model, const Packer& packer, Activations& activations)
    : width_(model.layer_inputs.value().norm.weight.cols),
      table_(packer.embedding(model.layer_inputs.value().table)),
      projection_(packer.plain_stack({&model.layer_inputs.value().projection, 1})),
      norm_(packer.norm(model.layer_inputs.value().norm)),
      blend_(packer.constants(1, 1 / std::numbers::sqrt2_v<float>)),
      residual_(activations.residual),
      copy_(activations.normed),
      branch_(activations.branch()),
      inputs_(activations.inner("layer inputs", Rows::kTokens, table_.inputs, Role::kHidden)),
      projected_(activations.inner("projected", Rows::kTokens, table_.inputs, Role::kHidden)) {
  for (const LayerSpec& layer : model.layers) {
    const auto& [mlp, norm] = layer.input.value();
    const Linear& up = packer.plain_stack({&mlp.up, 1}, &mlp);
    const Linear& down = packer.ending(mlp.down);
    const Matrix product =
        activations.inner("product", Rows::kTokens, up.outputs, Role::kLinearInput);
    layers_.push_back({up, down, packer.norm(norm), packer.floats(layer.scale),
                       mlp.up.weight.cut.value_or(TensorCut{}).first_row,
                       activations.inner("factors", Rows::kTokens, up.outputs, Role::kHidden),
                       packer.input_for(down, product, Writer::kLinear)});
  }
}

void LayerInputs::enter(Backend& backend) const {
  backend.embed(table_, std::sqrt(static_cast<float>(width_)), nullptr, inputs_);
  backend.copy(Rows::kTokens, residual_, copy_);
  backend.linear(Rows::kTokens, projection_, copy_, projected_);
}

void LayerInputs::add(Backend& backend, int layer) const {
  const auto& [up, down, norm, scale, first_col, factors, product] = layers_[layer];
  const Matrix input = inputs_.columns(layer * width_, width_);
  backend.add_normalized(Rows::kTokens, norm_, projected_.columns(layer * width_, width_), blend_,
                         input);
  backend.copy(Rows::kTokens, residual_, copy_);
  backend.linear(Rows::kTokens, up, copy_, factors);
  backend.multiply(Rows::kTokens, input.columns(first_col, up.outputs), Factors::kEach, factors,
                   product);
  backend.linear(Rows::kTokens, down, product, branch_);
  backend.add_normalized(Rows::kTokens, norm, branch_, scale, residual_);
}

}  // namespace warploom
