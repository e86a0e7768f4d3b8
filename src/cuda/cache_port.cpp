#include "cuda/cache_port.h"

#include <algorithm>
#include <utility>

#include "cuda/kernels/rows.h"

namespace warploom::cuda {
namespace {

class DeviceCachePort final : public CachePort {
 public:
  DeviceCachePort(const Gpu& gpu, CacheMemory memory, const LayerCounter& counter)
      : gpu_(gpu), memory_(std::move(memory)), counter_(counter) {}

  ~DeviceCachePort() override {
    try {
      gpu_.bind();
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a failed step has reported it.
    }
  }

  std::vector<PageFormat> formats() const override { return formats_of(memory_); }
  int64_t passed_layers() override { return counter_.passed(); }

  void copy(const PageCopy& copy) override {
    gpu_.bind();
    for (size_t i = 0; i < copy.pages.size(); ++i)
      stream_.copy(memory_[copy.layer].runs_of(copy, i));
    stream_.synchronize();
  }

  std::shared_ptr<std::byte> allocate_staging(size_t bytes) override {
    gpu_.bind();
    return allocate_pinned(bytes);
  }

 private:
  const Gpu& gpu_;
  CacheMemory memory_;
  const LayerCounter& counter_;
  Stream stream_;
};

}  // namespace

LayerCounter::LayerCounter(Stream& stream, int layers, bool reports) : layers_(layers) {
  if (!reports) return;
  count_ = allocate_device(sizeof(int64_t));
  stream.clear(count_.get(), sizeof(int64_t));
  reported_ = allocate_pinned(sizeof(int64_t));
  std::fill_n(reported_.get(), sizeof(int64_t), std::byte{});
}

void LayerCounter::count_layers(Stream& stream, int layers) const {
  if (!reported_ || layers == 0) return;
  stream.launch("count_layer", {1, 1},
                CountLayerParams{reinterpret_cast<int64_t*>(count_.get()),
                                 reinterpret_cast<int64_t*>(reported_.get()), layers});
}

int64_t LayerCounter::passed() const {
  if (!reported_) return of_steps_;
  return std::atomic_ref(*reinterpret_cast<int64_t*>(reported_.get())).load();
}

std::unique_ptr<CachePort> make_cache_port(const Gpu& gpu, CacheMemory memory,
                                           const LayerCounter& counter) {
  gpu.bind();
  return std::make_unique<DeviceCachePort>(gpu, std::move(memory), counter);
}

}  // namespace warploom::cuda
