// Copies a call's small tensors into the layouts that the kernels read, all in one launch.
#pragma once

#include "cuda/ops/call.h"

namespace warploom::cuda::ops {

// Every pointer is to scratch, which holds its values after `launch`.
class Staging {
 public:
  explicit Staging(Call& call) : call_(call) {}

  float* add(StagedFloats floats);  // Whose `to` it sets.
  // A tensor of one dimension, and `zeros` after it. Null without one.
  float* add(const std::optional<Tensor>& vector, int zeros = 0);
  const int32_t* add_count(int count);

  void launch();

 private:
  Call& call_;
  StageParams params_{};
  int64_t largest_ = 0;
};

}  // namespace warploom::cuda::ops
