#pragma once

#include <vector>

#include "backend/backend.h"
#include "base/thread_pool.h"
#include "cuda/stream.h"

namespace warploom::cuda {

// A Linear in the layout of kernels/gemm.h. Unless gated, that is the checkpoint's own order.
struct PackedLinear : Linear {
  DType dtype = DType::kBFloat16;
  int weight_rows = 0;
  int stride = 0;  // Elements from one row to the next.
  Activation activation = Activation::kNone;
  bool gated = false;
  bool adds = false;
  DeviceMemory weight;
  DeviceMemory bias;    // May be null.
  DeviceMemory scales;  // By `scaling`: null, a float for each row, or [chunks, runs] of RunScales.
};

// Reads weights on several threads, each through a small pinned buffer: pinning is slower than
// copying, so large buffers would cost more than they save.
class WeightLoader {
 public:
  WeightLoader(DType dtype, int threads);

  // Throws InputError for a shape or a quantization that the kernels cannot take.
  PackedLinear load(const LinearSource& source);

  template <typename T>
  DeviceMemory load(std::span<const T> values) {
    return load_bytes(std::as_bytes(values));
  }

 private:
  struct Lane {
    Stream stream;
    PinnedMemory buffer;
    DeviceMemory unquantized;
  };

  void load_rows(const LinearSource& source, const PackedLinear& packed);
  DeviceMemory load_bytes(std::span<const std::byte> bytes);

  DType dtype_;
  ThreadPool pool_;
  std::vector<Lane> lanes_;  // One for each thread.
};

}  // namespace warploom::cuda
