#pragma once

#include <functional>
#include <string>
#include <unordered_map>

#include "cuda/driver.h"

namespace warploom::cuda {

struct LaunchShape {
  int blocks;
  int threads;
  int shared_bytes = 0;
  int cluster = 1;
};

// `count` runs of `bytes` each, on the host or the device.
struct StridedCopy {
  void* to;
  size_t to_stride;
  const void* from;
  size_t from_stride;
  size_t bytes;
  size_t count;
};

// Work for the current GPU, done in order. Only `synchronize` waits.
class Stream {
 public:
  Stream();

  // The kernel may start while the one ahead still runs; kernels/ptx.cuh has the rules.
  template <typename Params>
  void launch(const std::string& kernel, const LaunchShape& shape, const Params& params) {
    launch_erased(kernel, shape, &params);
  }

  // Loading a kernel may take device memory, and its first launch would otherwise do it.
  CUfunction load(const std::string& kernel);

  void upload(void* device, const void* host, size_t bytes);
  void copy(const StridedCopy& runs);
  void clear(void* device, size_t bytes);

  // Records the launches that `enqueue` makes on this stream, without running them.
  Graph capture(const std::function<void()>& enqueue);
  void replay(const Graph& graph);

  void record(const Event& event);
  void synchronize();

 private:
  void launch_erased(const std::string& kernel, const LaunchShape& shape, const void* params);

  std::unique_ptr<CUstream_st, Release> stream_;
  std::unordered_map<std::string, CUfunction> kernels_;
};

}  // namespace warploom::cuda
