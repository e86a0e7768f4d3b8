#pragma once

#include <optional>

#include "layers/experts.h"
#include "layers/mlp.h"

namespace warploom {

// The second half of a layer: a norm, then a dense MLP, experts or both.
class FeedForward {
 public:
  FeedForward(const LayerSpec& spec, const Packer& packer, Activations& activations);
  void forward(Backend& backend, Rows rows, const Matrix& residual) const;

 private:
  Norm norm_;
  std::optional<MlpBlock> mlp_;
  std::optional<ExpertsBlock> experts_;
};

}  // namespace warploom
