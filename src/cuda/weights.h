#pragma once

#include <vector>

#include "backend/backend.h"
#include "base/thread_pool.h"
#include "cuda/stream.h"

namespace warploom::cuda {

// A Linear in the layout of kernels/gemm.h. Unless gated, that is the checkpoint's own.
struct PackedLinear : Linear {
  DType dtype = DType::kBFloat16;
  int weight_rows = 0;
  Activation activation = Activation::kNone;
  bool gated = false;
  DeviceMemory weight;
  DeviceMemory bias;  // May be null.
};

// Reads weights on several threads, each through a small pinned buffer: pinning is slower than
// copying, so large buffers would cost more than they save.
class WeightLoader {
 public:
  WeightLoader(DType dtype, int threads);

  // Throws InputError for a shape that the kernels cannot take.
  PackedLinear load(const LinearSource& source);
  DeviceMemory load(std::span<const float> values);

 private:
  struct Lane {
    Stream stream;
    PinnedMemory buffer;
  };

  DType dtype_;
  ThreadPool pool_;
  std::vector<Lane> lanes_;  // One for each thread.
};

}  // namespace warploom::cuda
