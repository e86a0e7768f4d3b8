#pragma once

#include <functional>
#include <string>

#include "backend/cache_port.h"
#include "cuda/driver.h"

namespace warploom::cuda {

struct LaunchShape {
  int blocks;
  int threads;
  int shared_bytes = 0;
  int cluster = 1;
};

// Work for the current GPU, done in order. Only `synchronize` waits.
class Stream {
 public:
  Stream();
  explicit Stream(CUstream borrowed) : stream_(borrowed) {}

  // The kernel may start while the one ahead still runs; kernels/ptx.cuh has the rules. On a
  // borrowed stream it never does, as the one ahead may be writing what ours take for constant.
  template <typename Params>
  void launch(const std::string& kernel, const LaunchShape& shape, const Params& params) {
    launch_erased(kernel, shape, &params);
  }

  void upload(void* device, const void* host, size_t bytes);
  void download(void* host, const void* device, size_t bytes);
  void copy(const StridedCopy& runs);
  void fill(void* device, uint8_t byte, size_t bytes);
  void clear(void* device, size_t bytes) { fill(device, 0, bytes); }

  // Records the launches that `enqueue` makes on this stream, without running them.
  Graph capture(const std::function<void()>& enqueue);
  void replay(const Graph& graph);

  CUstream get() const { return stream_; }

  void record(const Event& event);
  void synchronize();

 private:
  void launch_erased(const std::string& kernel, const LaunchShape& shape, const void* params);

  CUstream stream_ = nullptr;
  std::unique_ptr<CUstream_st, Release> owner_;  // Null if it is borrowed.
};

}  // namespace warploom::cuda
