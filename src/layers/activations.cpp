#include "layers/activations.h"

namespace warploom {

Activations::Activations(const ModelSpec& model, Backend& backend)
    : residual(backend.allocate(Rows::kTokens, model.shape.hidden, Role::kHidden)),
      normed(backend.allocate(Rows::kTokens, model.shape.hidden, Role::kLinearInput)),
      attention_input(normed),
      backend_(backend) {
  if (!model.rope) return;
  angles = backend.allocate(Rows::kTokens, model.rotary_width(false), Role::kFloat32);
  sliding_angles = model.sliding_rope
                       ? backend.allocate(Rows::kTokens, model.rotary_width(true), Role::kFloat32)
                       : angles;
}

Matrix Activations::inner(const std::string& name, Rows rows, int cols, Role role) {
  const auto [entry, is_new] = inner_.try_emplace({name, cols});
  if (is_new) entry->second = backend_.allocate(rows, cols, role);
  return entry->second;
}

}  // namespace warploom
