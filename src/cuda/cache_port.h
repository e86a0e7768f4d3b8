#pragma once

#include <atomic>
#include <memory>

#include "backend/backend.h"
#include "cuda/gpu.h"
#include "cuda/stream.h"

namespace warploom::cuda {

// Counts for CachePort::passed_layers.
class LayerCounter {
 public:
  LayerCounter(Stream& stream, int layers, bool reports);

  // After each layer's attention. It launches nothing unless it reports.
  void count_layers(Stream& stream, int layers) const;
  void count_step() { of_steps_ += layers_; }  // That was waited for.

  int64_t passed() const;  // From any thread.

 private:
  int layers_;
  std::atomic<int64_t> of_steps_ = 0;
  DeviceMemory count_;
  PinnedMemory reported_;
};

// It copies on a stream of its own.
std::unique_ptr<CachePort> make_cache_port(const Gpu& gpu, CacheMemory memory,
                                           const LayerCounter& counter);

}  // namespace warploom::cuda
