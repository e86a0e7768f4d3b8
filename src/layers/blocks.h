// The parts of a layer, packed for one back end.
#pragma once

#include <optional>
#include <span>

#include "backend/backend.h"
#include "checkpoint/checkpoint.h"
#include "layers/model_spec.h"

namespace warploom {

// Moves weights from a checkpoint into a back end.
class Packer {
 public:
  Packer(const Checkpoint& checkpoint, Backend& backend)
      : checkpoint_(checkpoint), backend_(backend) {}

  const Linear& matrix(const TensorSpec& tensor) const;
  // One Linear whose rows are those of `parts`, in order.
  const Linear& stack(std::span<const ProjectionSpec> parts,
                      Activation activation = Activation::kNone, bool gated = false) const;
  Norm norm(const std::optional<NormSpec>& spec) const;

 private:
  const Checkpoint& checkpoint_;
  Backend& backend_;
};

// What flows through a layer; all layers share one set. A block reads `normed` and writes `branch`.
struct Activations {
  Activations(const ModelSpec& model, Backend& backend);

  Matrix residual;
  Matrix normed;
  Matrix branch;
  Matrix qkv;
  Matrix attended;
  Matrix expanded;               // The MLP's inner values.
  std::optional<Matrix> angles;  // With RoPE.
};

class AttentionBlock {
 public:
  AttentionBlock(const AttentionSpec& spec, const ModelShape& shape, int layer,
                 const Packer& packer);
  void forward(Backend& backend, const Activations& activations) const;

 private:
  const Linear& qkv_;
  Attention attention_;
  const Linear& output_;
};

class MlpBlock {
 public:
  MlpBlock(const MlpSpec& spec, const Packer& packer);
  void forward(Backend& backend, const Activations& activations) const;

 private:
  const Linear& up_;
  const Linear& down_;
};

}  // namespace warploom
