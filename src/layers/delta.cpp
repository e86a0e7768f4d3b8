#include "layers/delta.h"

namespace warploom {

DeltaBlock::DeltaBlock(const DeltaSpec& spec, int layer, const Norm& norm, const Packer& packer,
                       Activations& activations)
    : norm_(norm),
      projection_(packer.stack(spec.inputs)),
      gate_projection_(packer.plain_stack(spec.gates)),
      rule_{.layer = layer,
            .query_taps = packer.floats(spec.taps[0]),
            .key_taps = packer.floats(spec.taps[1]),
            .value_taps = packer.floats(spec.taps[2]),
            .log_rates = packer.floats(spec.log_rates),
            .biases = packer.floats(spec.biases),
            .norm_weight = packer.floats(spec.norm.weight),
            .epsilon = spec.norm.epsilon},
      output_(packer.ending(spec.output)),
      residual_(activations.residual),
      normed_(packer.input_for(projection_, activations.normed, Writer::kNorm)),
      plain_normed_(packer.input_for(gate_projection_, activations.normed, Writer::kNorm)),
      inputs_(activations.inner("qkv", Rows::kTokens, projection_.outputs, Role::kHidden)),
      gates_(activations.inner("gates", Rows::kTokens, gate_projection_.outputs, Role::kHidden)),
      mixed_(packer.input_for(
          output_, activations.inner("attended", Rows::kTokens, output_.inputs, Role::kLinearInput),
          Writer::kLinear)) {}

void DeltaBlock::forward(Backend& backend, const Matrix& sum) const {
  backend.linear(Rows::kTokens, projection_, normed_, inputs_);
  if (normed_.codes.data != nullptr) {
    backend.normalize(Rows::kTokens, norm_, residual_, plain_normed_);
  }
  backend.linear(Rows::kTokens, gate_projection_, plain_normed_, gates_);
  backend.delta_rule(rule_, inputs_, gates_, mixed_);
  backend.linear(Rows::kTokens, output_, mixed_, sum);
}

}  // namespace warploom
