#include "layers/draft_head.h"

namespace warploom {
namespace {

// Their inputs are written in parts, so they cannot be quantized.
const Linear* pack_plain(const Packer& packer, const std::optional<ProjectionSpec>& projection) {
  return projection ? &packer.plain(*projection) : nullptr;
}

}  // namespace

DraftFeatures::DraftFeatures(const ModelSpec& head, const Packer& packer, Backend& backend,
                             Activations& activations) {
  const DraftHeadSpec& spec = head.draft_head.value();
  token_norm_ = packer.norm(spec.token_norm);
  feature_norm_ = packer.norm(spec.feature_norm);
  taps_ = spec.taps;
  fusion_ = pack_plain(packer, spec.fusion);
  join_ = pack_plain(packer, spec.join);
  norms_residual_ = spec.norms_residual;
  features_ = backend.allocate(Rows::kTokens, head.shape.hidden, Role::kHidden);
  pair_ = backend.allocate(Rows::kTokens, 2 * head.shape.hidden, Role::kLinearInput);
  if (fusion_ != nullptr) {
    tapped_ = backend.allocate(Rows::kTokens, fusion_->inputs, Role::kLinearInput);
  }
  if (feed_attention()) activations.attention_input = pair_;
}

void DraftFeatures::tap(Backend& target, int layer, const Matrix& residual) const {
  for (int col = 0; const int tap : taps_) {
    if (tap == layer) target.copy(Rows::kTokens, residual, tapped_.columns(col, residual.cols));
    col += residual.cols;
  }
}

void DraftFeatures::take(Backend& target, const Norm& final_norm, const Matrix& residual) const {
  if (follow_final_norm()) return target.normalize(Rows::kTokens, final_norm, residual, features_);
  target.linear(Rows::kTokens, *fusion_, tapped_, features_);
}

void DraftFeatures::enter(Backend& head, const Matrix& residual) const {
  const int hidden = residual.cols;
  head.normalize(Rows::kTokens, token_norm_, residual, pair_.columns(0, hidden));
  head.normalize(Rows::kTokens, feature_norm_, features_, pair_.columns(hidden, hidden));
  if (join_ != nullptr) return head.linear(Rows::kTokens, *join_, pair_, residual);
  if (norms_residual_) return head.normalize(Rows::kTokens, feature_norm_, features_, residual);
  head.copy(Rows::kTokens, features_, residual);
}

void DraftFeatures::leave(Backend& head, const Norm& final_norm, const Matrix& residual) const {
  if (follow_final_norm()) return head.normalize(Rows::kOutputs, final_norm, residual, features_);
  head.copy(Rows::kOutputs, residual, features_);
}

}  // namespace warploom
