#pragma once

#include "layers/activations.h"
#include "layers/packer.h"

namespace warploom {

// A dense MLP, from the normed `input` to a sum.
class MlpBlock {
 public:
  MlpBlock(const MlpSpec& spec, const Packer& packer, Activations& activations);
  const Matrix& input() const { return normed_; }
  // Comes first, while the form of the input without codes holds it.
  void weigh(Backend& backend, Rows rows) const;
  void forward(Backend& backend, Rows rows, const Matrix& sum) const;

 private:
  struct Weighing {
    const Linear& projection;
    Matrix input;
    Matrix weights;
    Matrix unweighed;
  };

  const Linear& up_;
  const Linear& down_;
  Matrix normed_;
  Matrix expanded_;
  std::optional<Weighing> weighing_;
};

}  // namespace warploom
