#pragma once

#include "layers/activations.h"
#include "layers/packer.h"

namespace warploom {

// The gated delta rule, from the `input` that `norm` gave to a sum.
class DeltaBlock {
 public:
  DeltaBlock(const DeltaSpec& spec, int layer, const Norm& norm, const Packer& packer,
             Activations& activations);
  const Matrix& input() const { return normed_; }
  void forward(Backend& backend, const Matrix& sum) const;

 private:
  Norm norm_;
  const Linear& projection_;
  const Linear& gate_projection_;  // Quantized checkpoints leave it in 16 bits.
  DeltaRule rule_;
  const Linear& output_;
  Matrix residual_;
  Matrix normed_;
  Matrix plain_normed_;
  Matrix inputs_;
  Matrix gates_;
  Matrix mixed_;
};

}  // namespace warploom
