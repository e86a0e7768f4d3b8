#pragma once

#include "layers/activations.h"
#include "layers/packer.h"

namespace warploom {

// As in Attention.
struct CachePlace {
  int layer = 0;
  int frees = 1;
};

// Grouped-query attention, from the normed `input` to a sum.
class AttentionBlock {
 public:
  AttentionBlock(const AttentionSpec& spec, const ModelShape& shape, CachePlace place,
                 const Packer& packer, Activations& activations);
  const Matrix& input() const { return normed_; }
  void forward(Backend& backend, const Matrix& sum) const;

 private:
  const Linear& projection_;
  Attention attention_;
  const Linear& output_;
  std::optional<Matrix> angles_;
  Matrix normed_;
  Matrix qkv_;
  Matrix attended_;
};

}  // namespace warploom
