#pragma once

#include <span>
#include <vector>

#include "base/thread_pool.h"
#include "cuda/gpu.h"
#include "cuda/packed_linear.h"
#include "cuda/stream.h"

namespace warploom::cuda {

// Reads weights on several threads, each through a small pinned buffer: pinning is slower than
// copying, so large buffers would cost more than they save.
class WeightLoader {
 public:
  // What it loads is added to `memory`, and so may outlive it.
  WeightLoader(DType dtype, int threads, std::vector<DeviceMemory>& memory);

  // Both throw InputError for a shape or a quantization that the kernels cannot take.
  PackedLinear load(const LinearSource& source);
  PackedLinear load_experts(std::span<const LinearSource> sources);

  float* load_floats(std::span<const float> values);

 private:
  struct Lane {
    Stream stream;
    PinnedMemory buffer;
    DeviceMemory unquantized;
  };

  PackedLinear describe(const LinearSource& source) const;
  void fill(std::span<const LinearSource> sources, PackedLinear& packed);
  void load_rows(std::span<const LinearSource> sources, PackedLinear& packed);
  void load_mx(std::span<const LinearSource> sources, PackedLinear& packed);
  std::byte* allocate(size_t bytes, bool zeroed);
  Lane& lane_of(int thread);

  const Gpu& gpu_ = Gpu::use();
  DType dtype_;
  std::vector<DeviceMemory>& memory_;
  ThreadPool pool_;
  std::vector<Lane> lanes_;  // One for each thread.
};

}  // namespace warploom::cuda
