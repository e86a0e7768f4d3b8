#include "layers/feed_forward.h"

namespace warploom {

FeedForward::FeedForward(const LayerSpec& spec, const Packer& packer, Activations& activations)
    : norm_(packer.norm(spec.mlp_norm)), after_(packer.norm(spec.after_mlp)) {
  if (spec.mlp) mlp_.emplace(*spec.mlp, packer, activations);
  if (spec.experts) experts_.emplace(*spec.experts, packer, activations);
  if (spec.after_mlp) branch_ = activations.branch();
  if (!spec.input) scale_ = packer.floats(spec.scale);
  if (const auto& norms = spec.expert_norms) {
    expert_norms_ = {packer.norm(norms->router), packer.norm(norms->experts),
                     packer.norm(norms->after_mlp), packer.norm(norms->after_experts),
                     activations.branch("part")};
  }
}

void FeedForward::forward(Backend& backend, Rows rows, const Matrix& residual) const {
  if (after_.weight == nullptr) return add_both(backend, rows, residual, residual);
  expert_norms_ ? add_each_normalized(backend, rows, residual)
                : add_both(backend, rows, residual, branch_);
  backend.add_normalized(rows, after_, branch_, scale_, residual);
}

// Both read the residual as it came, and the forms of their input share memory. So the experts take
// theirs first, and add last.
void FeedForward::add_both(Backend& backend, Rows rows, const Matrix& residual,
                           const Matrix& sum) const {
  if (experts_) {
    backend.normalize(rows, norm_, residual, experts_->input());
    experts_->route(backend, rows);
    experts_->dispatch(backend);
  }
  if (mlp_) {
    mlp_->weigh(backend, rows);
    const Matrix& input = mlp_->input();
    if (!experts_ || input.codes.data != nullptr) backend.normalize(rows, norm_, residual, input);
    mlp_->forward(backend, rows, sum);
  }
  if (experts_) experts_->finish(backend, sum);
}

void FeedForward::add_each_normalized(Backend& backend, Rows rows, const Matrix& residual) const {
  const auto& [router, of_experts, after_mlp, after_experts, part] = expert_norms_.value();
  const MlpBlock& mlp = mlp_.value();
  const ExpertsBlock& experts = experts_.value();
  backend.normalize(rows, norm_, residual, mlp.input());
  mlp.forward(backend, rows, part);
  backend.add_normalized(rows, after_mlp, part, nullptr, branch_);

  backend.normalize(rows, router, residual, experts.input());
  experts.route(backend, rows);
  backend.normalize(rows, of_experts, residual, experts.input());
  experts.dispatch(backend);
  experts.finish(backend, part);
  backend.add_normalized(rows, after_experts, part, nullptr, branch_);
}

}  // namespace warploom
