#pragma once

#include <vector>

#include "layers/activations.h"
#include "layers/packer.h"

namespace warploom {

// Each layer's own input, as LayerInputsSpec and LayerInputSpec define it.
class LayerInputs {
 public:
  LayerInputs(const ModelSpec& model, const Packer& packer, Activations& activations);
  void enter(Backend& backend) const;  // While the residual is the embedding.
  void add(Backend& backend, int layer) const;

 private:
  struct Layer {
    const Linear& up;
    const Linear& down;
    Norm norm;
    const float* scale;
    int first_col;  // Of the layer's input, for this rank.
    Matrix factors;
    Matrix product;
  };

  int width_;
  const Linear& table_;
  const Linear& projection_;
  Norm norm_;
  const float* blend_;
  std::vector<Layer> layers_;
  Matrix residual_;
  Matrix copy_;  // Of the residual, as a product takes it.
  Matrix branch_;
  Matrix inputs_;
  Matrix projected_;
};

}  // namespace warploom
