#include "layers/feed_forward.h"

namespace warploom {

FeedForward::FeedForward(const LayerSpec& spec, const Packer& packer, Activations& activations)
    : norm_(packer.norm(spec.mlp_norm)) {
  if (spec.mlp) mlp_.emplace(*spec.mlp, packer, activations);
  if (spec.experts) experts_.emplace(*spec.experts, packer, activations);
}

// Both read the residual as it came, and the forms of their input share memory. So the experts take
// theirs first, and add last.
void FeedForward::forward(Backend& backend, Rows rows, const Matrix& residual) const {
  if (experts_) {
    backend.normalize(rows, norm_, residual, experts_->input());
    experts_->dispatch(backend, rows);
  }
  if (mlp_) {
    const Matrix& input = mlp_->input();
    if (!experts_ || input.codes.data != nullptr) backend.normalize(rows, norm_, residual, input);
    mlp_->forward(backend, rows, residual);
  }
  if (experts_) experts_->finish(backend, residual);
}

}  // namespace warploom
