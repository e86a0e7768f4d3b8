#pragma once

#include "layers/activations.h"
#include "layers/packer.h"

namespace warploom {

// The features between a model and its draft head, as DraftHeadSpec defines them. They and their
// weights belong to the head's back end.
class DraftFeatures {
 public:
  // May replace the input of attention, so it comes before the layer.
  DraftFeatures(const ModelSpec& head, const Packer& packer, Backend& backend,
                Activations& activations);

  bool follow_final_norm() const { return fusion_ == nullptr; }
  bool feed_attention() const { return join_ == nullptr; }

  // In the target's steps: a row of features for each token.
  void tap(Backend& target, int layer, const Matrix& residual) const;
  void take(Backend& target, const Norm& final_norm, const Matrix& residual) const;

  // In the head's steps. It reads a row for each token, and leaves one for each output.
  void enter(Backend& head, const Matrix& residual) const;  // Which holds the embeddings.
  void leave(Backend& head, const Norm& final_norm, const Matrix& residual) const;

 private:
  Norm token_norm_;
  Norm feature_norm_;
  std::vector<int> taps_;
  const Linear* fusion_;
  const Linear* join_;
  bool norms_residual_;
  Matrix features_;
  Matrix pair_;
  Matrix tapped_;
};

}  // namespace warploom
