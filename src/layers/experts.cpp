#include "layers/experts.h"

namespace warploom {

ExpertsBlock::ExpertsBlock(const ExpertsSpec& spec, const Packer& packer, Activations& activations)
    : router_(packer.plain(spec.router)),
      routing_(spec.routing),
      up_(packer.experts_up(spec.mlps)),
      down_(packer.experts_down(spec.mlps)),
      normed_(packer.input_for(router_, activations.normed, Writer::kNorm)),
      logits_(activations.inner("router logits", Rows::kTokens, router_.outputs, Role::kFloat32)),
      dispatched_(packer.input_for(
          up_, activations.inner("dispatched", Rows::kRouted, up_.inputs, Role::kLinearInput),
          Writer::kDispatch)),
      expanded_(packer.input_for(
          down_, activations.inner("in experts", Rows::kRouted, down_.inputs, Role::kLinearInput),
          Writer::kLinear)),
      results_(activations.inner("results", Rows::kRouted, down_.outputs, Role::kHidden)) {
  routing_.selection_bias = packer.floats(spec.selection_bias);
  routing_.expert_scales = packer.floats(spec.scales);
}

void ExpertsBlock::route(Backend& backend, Rows rows) const {
  backend.linear(rows, router_, normed_, logits_);
  backend.route(rows, routing_, logits_);
}

void ExpertsBlock::dispatch(Backend& backend) const { backend.dispatch(normed_, dispatched_); }

void ExpertsBlock::finish(Backend& backend, const Matrix& residual) const {
  backend.linear(Rows::kRouted, up_, dispatched_, expanded_);
  backend.linear(Rows::kRouted, down_, expanded_, results_);
  backend.combine(results_, residual);
}

}  // namespace warploom
