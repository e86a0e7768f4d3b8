#pragma once

#include "layers/activations.h"
#include "layers/packer.h"

namespace warploom {

// Routed experts, from the normed `input`, which has no codes, to a residual.
class ExpertsBlock {
 public:
  ExpertsBlock(const ExpertsSpec& spec, const Packer& packer, Activations& activations);
  const Matrix& input() const { return normed_; }
  void route(Backend& backend, Rows rows) const;
  // Hands the rows out. `input` is not read again.
  void dispatch(Backend& backend) const;
  // Runs the experts and adds their results.
  void finish(Backend& backend, const Matrix& residual) const;

 private:
  const Linear& router_;
  Routing routing_;
  const Linear& up_;
  const Linear& down_;
  Matrix normed_;
  Matrix logits_;
  Matrix dispatched_;
  Matrix expanded_;
  Matrix results_;
};

}  // namespace warploom
