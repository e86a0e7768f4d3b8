#pragma once

#include <optional>

#include "layers/experts.h"
#include "layers/mlp.h"

namespace warploom {

// The second half of a layer: a norm, then a dense MLP, experts or both, and perhaps a norm.
class FeedForward {
 public:
  FeedForward(const LayerSpec& spec, const Packer& packer, Activations& activations);
  void forward(Backend& backend, Rows rows, const Matrix& residual) const;

 private:
  struct ExpertNorms {
    Norm router;
    Norm experts;
    Norm after_mlp;
    Norm after_experts;
    Matrix part;  // What either gives, before its norm.
  };

  void add_both(Backend& backend, Rows rows, const Matrix& residual, const Matrix& sum) const;
  void add_each_normalized(Backend& backend, Rows rows, const Matrix& residual) const;

  Norm norm_;
  Norm after_;
  const float* scale_ = nullptr;
  Matrix branch_;  // With a norm after.
  std::optional<ExpertNorms> expert_norms_;
  std::optional<MlpBlock> mlp_;
  std::optional<ExpertsBlock> experts_;
};

}  // namespace warploom
