#pragma once

#include "layers/activations.h"
#include "layers/packer.h"

namespace warploom {

// A dense MLP, from the normed `input` to a residual.
class MlpBlock {
 public:
  MlpBlock(const MlpSpec& spec, const Packer& packer, Activations& activations);
  const Matrix& input() const { return normed_; }
  void forward(Backend& backend, Rows rows, const Matrix& residual) const;

 private:
  const Linear& up_;
  const Linear& down_;
  Matrix normed_;
  Matrix expanded_;
};

}  // namespace warploom
