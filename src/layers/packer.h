#pragma once

#include <optional>
#include <span>
#include <vector>

#include "backend/backend.h"
#include "layers/conversion.h"
#include "layers/placements.h"

namespace warploom {

// Moves weights from a checkpoint into a back end, and notes where they went.
class Packer {
 public:
  Packer(const Checkpoint& checkpoint, Backend& backend, Conversion conversion,
         Placements& placements)
      : checkpoint_(checkpoint),
        backend_(backend),
        conversion_(conversion),
        placements_(placements) {}

  // These are never quantized.
  const Linear& embedding(const TensorSpec& tensor) const;
  const Linear& plain(const ProjectionSpec& projection) const;
  // An adapter may change this one. It has the activation of the MLP that it is the `up` of.
  const Linear& plain_stack(std::span<const ProjectionSpec> parts,
                            const MlpSpec* up_of = nullptr) const;
  const Expansion& expansion(const TensorSpec& tensor) const;
  const float* floats(const std::optional<TensorSpec>& tensor) const;  // Null for none.
  const float* constants(int count, float value) const;
  Norm norm(const std::optional<NormSpec>& spec) const;

  // If `tied`, it is also read as an embedding.
  const Linear& head(const TensorSpec& tensor, bool tied) const;
  // One Linear whose rows are those of `parts`, in order.
  const Linear& stack(std::span<const ProjectionSpec> parts) const;
  // A block's last Linear, which adds to the residual.
  const Linear& ending(const ProjectionSpec& projection) const;
  // An MLP's first Linear, with its gate and activation.
  const Linear& up(const MlpSpec& mlp) const;
  const Linear& experts_up(std::span<const MlpSpec> mlps) const;
  const Linear& experts_down(std::span<const MlpSpec> mlps) const;

  Matrix input_for(const Linear& reader, const Matrix& matrix, Writer writer) const {
    return backend_.input_for(reader, matrix, writer);
  }

 private:
  struct Form {
    Quantization converts = Quantization::kNone;
    bool keeps_codes = true;  // Of a weight that is stored quantized.
    const MlpSpec* up_of = nullptr;
    bool adds = false;
    bool routed = false;
    bool adaptable = false;
  };

  const Linear& pack(std::vector<Stack> stacks, const Form& form) const;

  const Checkpoint& checkpoint_;
  Backend& backend_;
  Conversion conversion_;
  Placements& placements_;
};

}  // namespace warploom
