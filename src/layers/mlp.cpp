#include "layers/mlp.h"

namespace warploom {

MlpBlock::MlpBlock(const MlpSpec& spec, const Packer& packer, Activations& activations)
    : up_(packer.up(spec)),
      down_(packer.ending(spec.down)),
      normed_(packer.input_for(up_, activations.normed, Writer::kNorm)),
      expanded_(packer.input_for(
          down_, activations.inner("expanded", Rows::kTokens, down_.inputs, Role::kLinearInput),
          Writer::kLinear)) {
  if (!spec.weight) return;
  weighing_.emplace(
      Weighing{packer.plain_stack({&*spec.weight, 1}), activations.normed,
               activations.inner("weights", Rows::kTokens, 1, Role::kHidden),
               activations.inner("unweighed", Rows::kTokens, up_.outputs, Role::kHidden)});
}

void MlpBlock::weigh(Backend& backend, Rows rows) const {
  if (weighing_) backend.linear(rows, weighing_->projection, weighing_->input, weighing_->weights);
}

// The weight goes in before the last product, which can then add.
void MlpBlock::forward(Backend& backend, Rows rows, const Matrix& sum) const {
  backend.linear(rows, up_, normed_, weighing_ ? weighing_->unweighed : expanded_);
  if (weighing_) {
    backend.multiply(rows, weighing_->unweighed, Factors::kSigmoidOfFirst, weighing_->weights,
                     expanded_);
  }
  backend.linear(rows, down_, expanded_, sum);
}

}  // namespace warploom
