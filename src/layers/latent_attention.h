#pragma once

#include <optional>

#include "layers/activations.h"
#include "layers/packer.h"

namespace warploom {

// Latent attention, from the normed `input` to a sum.
class LatentAttentionBlock {
 public:
  LatentAttentionBlock(const LatentAttentionSpec& spec, int layer, const Packer& packer,
                       Activations& activations);
  const Matrix& input() const { return normed_; }
  void forward(Backend& backend, const Matrix& sum) const;

 private:
  struct QueryExpansion {
    Norm norm;
    const Linear& projection;
    Matrix input;
    Matrix normed;
  };

  // The latents, then the queries or their low rank. In this order the two meet at row 576, which
  // ends a run of scales and aligns the second view, whatever the queries' width.
  const Linear& projection_;
  LatentAttention attention_;
  const Linear& output_;
  Matrix normed_;
  Matrix projected_;
  Matrix latents_;
  Matrix queries_;
  Matrix angles_;
  Matrix attended_;
  std::optional<QueryExpansion> query_expansion_;
};

}  // namespace warploom
