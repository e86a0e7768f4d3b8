#pragma once

#include <functional>
#include <span>
#include <vector>

#include "base/thread_pool.h"
#include "cuda/gpu.h"
#include "cuda/packed_linear.h"
#include "cuda/region.h"
#include "cuda/stream.h"

namespace warploom::cuda {

// Reads weights on several threads, each through a small pinned buffer: pinning is slower than
// copying, so large buffers would cost more than they save.
class WeightLoader {
 public:
  // What it loads belongs to the regions, and so may outlive it. Scales and biases are floats.
  WeightLoader(DType dtype, int threads, Region& matrices, Region& floats);

  // Both throw InputError for a shape or a quantization that the kernels cannot take.
  PackedLinear load(const LinearSource& source);
  PackedLinear load_experts(std::span<const LinearSource> sources);

  float* load_floats(std::span<const float> values);

  // As in Backend::repack.
  void reload(std::span<const LinearSource> sources, PackedLinear packed) { fill(sources, packed); }
  void reload_floats(const float* place, std::span<const float> values);

 private:
  struct Lane {
    Stream stream;
    PinnedMemory buffer;
    DeviceMemory staged;     // As large as the buffer.
    DeviceMemory quantized;  // The same: codes, and from the middle their scales.

    std::byte* stage();
    bool gather(const MatrixSource& weight, Share rows, DType dtype, size_t row_bytes);
  };

  // Each allocates what `packed` does not have yet.
  void fill(std::span<const LinearSource> sources, PackedLinear& packed);
  void edit_floats(float*& place, size_t count, const std::function<void(float*)>& edit);
  void load_rows(std::span<const LinearSource> sources, PackedLinear& packed);
  void load_mx(std::span<const LinearSource> sources, PackedLinear& packed);
  void load_integers(std::span<const LinearSource> sources, PackedLinear& packed);
  // For a weight in runs of 64 rows. `write` is given whole ones: zeros, or if some rows are kept,
  // those that were there.
  using WriteRuns = std::function<void(const LinearSource&, int first_run, std::span<std::byte>)>;
  void load_runs(std::span<const LinearSource> sources, PackedLinear& packed,
                 const WriteRuns& write);
  void load_piece(Lane& lane, const LinearSource& source, Share rows, const PackedLinear& packed,
                  int first_packed) const;
  Lane& lane_of(int thread);

  const Gpu& gpu_ = Gpu::use();
  DType dtype_;
  Region& matrices_;
  Region& floats_;
  ThreadPool pool_;
  std::vector<Lane> lanes_;  // One for each thread.
};

}  // namespace warploom::cuda
