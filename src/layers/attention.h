#pragma once

#include "layers/activations.h"
#include "layers/packer.h"

namespace warploom {

// Grouped-query attention, from the normed `input` to the residual.
class AttentionBlock {
 public:
  AttentionBlock(const AttentionSpec& spec, const ModelShape& shape, int layer,
                 const Packer& packer, Activations& activations);
  const Matrix& input() const { return normed_; }
  void forward(Backend& backend, const Activations& activations) const;

 private:
  const Linear& projection_;
  Attention attention_;
  const Linear& output_;
  Matrix normed_;
  Matrix qkv_;
  Matrix attended_;
};

}  // namespace warploom
