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
  Packer(const Checkpoint& checkpoint, Backend& backend, Quantization quantization)
      : checkpoint_(checkpoint), backend_(backend), quantization_(quantization) {}

  const Linear& embedding(const TensorSpec& tensor) const;  // Never quantized.
  // INT8 converts it and FP8 does not. If `tied`, it is also read as an embedding.
  const Linear& head(const TensorSpec& tensor, bool tied) const;
  // One Linear whose rows are those of `parts`, in order.
  const Linear& stack(std::span<const ProjectionSpec> parts,
                      Activation activation = Activation::kNone, bool gated = false) const;
  // A block's last Linear, which adds to the residual.
  const Linear& ending(const ProjectionSpec& projection) const;
  Norm norm(const std::optional<NormSpec>& spec) const;
  Matrix input_for(const Linear& reader, const Matrix& matrix, Writer writer) const {
    return backend_.input_for(reader, matrix, writer);
  }

 private:
  LinearSource source_of(std::span<const ProjectionSpec> parts) const;

  const Checkpoint& checkpoint_;
  Backend& backend_;
  Quantization quantization_;
};

// What flows through a layer; all layers share one set. A block reads its `input`, which is a form
// of `normed`, and adds to a residual.
struct Activations {
  Activations(const ModelSpec& model, Backend& backend);

  Matrix residual;
  Matrix normed;
  Matrix qkv;
  Matrix attended;
  Matrix expanded;               // The MLP's inner values.
  std::optional<Matrix> angles;  // With RoPE.
};

class AttentionBlock {
 public:
  AttentionBlock(const AttentionSpec& spec, const ModelShape& shape, int layer,
                 const Packer& packer, const Activations& activations);
  const Matrix& input() const { return normed_; }
  void forward(Backend& backend, const Activations& activations) const;

 private:
  const Linear& qkv_;
  Attention attention_;
  const Linear& output_;
  Matrix normed_;
  Matrix attended_;
};

class MlpBlock {
 public:
  MlpBlock(const MlpSpec& spec, const Packer& packer, const Activations& activations);
  const Matrix& input() const { return normed_; }
  void forward(Backend& backend, Rows rows, const Matrix& residual) const;

 private:
  const Linear& up_;
  const Linear& down_;
  Matrix normed_;
  Matrix expanded_;
};

}  // namespace warploom
