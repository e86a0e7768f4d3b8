#include "layers/mlp.h"

namespace warploom {

MlpBlock::MlpBlock(const MlpSpec& spec, const Packer& packer, Activations& activations)
    : up_(packer.up(spec)),
      down_(packer.ending(spec.down)),
      normed_(packer.input_for(up_, activations.normed, Writer::kNorm)),
      expanded_(packer.input_for(
          down_, activations.inner("expanded", Rows::kTokens, down_.inputs, Role::kLinearInput),
          Writer::kLinear)) {}

void MlpBlock::forward(Backend& backend, Rows rows, const Matrix& residual) const {
  backend.linear(rows, up_, normed_, expanded_);
  backend.linear(rows, down_, expanded_, residual);
}

}  // namespace warploom
