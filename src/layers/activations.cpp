#include "layers/activations.h"

namespace warploom {

Activations::Activations(const ModelSpec& model, Backend& backend)
    : residual(backend.allocate(Rows::kTokens, model.shape.hidden, Role::kHidden)),
      normed(backend.allocate(Rows::kTokens, model.shape.hidden, Role::kLinearInput)),
      attention_input(normed),
      backend_(backend) {
  if (!model.rope) return;
  angles = backend.allocate(Rows::kTokens, model.shape.rotary_dim(), Role::kFloat32);
}

Matrix Activations::inner(const std::string& name, Rows rows, int cols, Role role) {
  const auto [entry, is_new] = inner_.try_emplace({name, cols});
  if (is_new) entry->second = backend_.allocate(rows, cols, role);
  return entry->second;
}

}  // namespace warploom
