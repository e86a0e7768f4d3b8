#include "cuda/ops/staging.h"

#include <algorithm>

#include "cuda/gpu.h"

namespace warploom::cuda::ops {

float* Staging::add(StagedFloats floats) {
  if (params_.tensors == kMaxStaged) throw Error("an operation stages too many tensors");
  const int64_t size = int64_t{floats.lines} * floats.line_floats;
  floats.to = call_.scratch<float>(size);
  largest_ = std::max(largest_, size);
  params_.floats[params_.tensors++] = floats;
  return floats.to;
}

float* Staging::add(const std::optional<Tensor>& vector, int zeros) {
  if (!vector) return nullptr;
  const auto size = static_cast<int>(vector->shape[0]);
  return add({.from = vector->numbers(), .group_floats = size, .line_floats = size + zeros});
}

const int32_t* Staging::add_count(int count) {
  params_.count = count;
  params_.count_to = call_.scratch<int32_t>(1);
  largest_ = std::max<int64_t>(largest_, 1);
  return params_.count_to;
}

void Staging::launch() {
  if (largest_ == 0) return;
  const int64_t blocks = std::min<int64_t>(ceil_div<int64_t>(largest_, kOpsThreads),
                                           int64_t{2} * Gpu::use().multiprocessors());
  call_.stream().launch("stage", {static_cast<int>(blocks), kOpsThreads}, params_);
}

}  // namespace warploom::cuda::ops
