#include "cuda/stream.h"

#include <array>

#include "base/error.h"
#include "cuda/gpu.h"

namespace warploom::cuda {

Stream::Stream() {
  Gpu::use();
  check(driver().cuStreamCreate(&stream_, CU_STREAM_NON_BLOCKING));
  owner_.reset(stream_);
}

void Stream::launch_erased(const std::string& kernel, const LaunchShape& shape,
                           const void* params) {
  const Gpu& gpu = Gpu::use();
  if (shape.shared_bytes > gpu.kernels().shared_bytes) {
    throw InputError(
        "{} has {} KiB of shared memory, and the model's {} needs {}; pass --device cpu",
        gpu.description(), gpu.kernels().shared_bytes >> 10, kernel, shape.shared_bytes >> 10);
  }
  std::array<CUlaunchAttribute, 2> attributes{};
  attributes[0].id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
  attributes[0].value.programmaticStreamSerializationAllowed = owner_ ? 1 : 0;
  attributes[1].id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
  attributes[1].value.clusterDim = {static_cast<unsigned>(shape.cluster), 1, 1};
  const CUlaunchConfig config{.gridDimX = static_cast<unsigned>(shape.blocks),
                              .gridDimY = 1,
                              .gridDimZ = 1,
                              .blockDimX = static_cast<unsigned>(shape.threads),
                              .blockDimY = 1,
                              .blockDimZ = 1,
                              .sharedMemBytes = static_cast<unsigned>(shape.shared_bytes),
                              .hStream = stream_,
                              .attrs = attributes.data(),
                              .numAttrs = shape.cluster > 1             ? 2U
                                          : gpu.kernels().start_early() ? 1U
                                                                        : 0U};
  void* argument = const_cast<void*>(params);
  check(driver().cuLaunchKernelEx(&config, gpu.kernel(kernel), &argument, nullptr));
}

void Stream::upload(void* device, const void* host, size_t bytes) {
  check(driver().cuMemcpyHtoDAsync(address_of(device), host, bytes, stream_));
}

void Stream::download(void* host, const void* device, size_t bytes) {
  check(driver().cuMemcpyDtoHAsync(host, address_of(device), bytes, stream_));
}

void Stream::copy(const StridedCopy& runs) {
  const CUDA_MEMCPY2D copy{.srcMemoryType = CU_MEMORYTYPE_UNIFIED,
                           .srcDevice = address_of(runs.from),
                           .srcPitch = runs.from_stride,
                           .dstMemoryType = CU_MEMORYTYPE_UNIFIED,
                           .dstDevice = address_of(runs.to),
                           .dstPitch = runs.to_stride,
                           .WidthInBytes = runs.bytes,
                           .Height = runs.count};
  check(driver().cuMemcpy2DAsync(&copy, stream_));
}

void Stream::fill(void* device, uint8_t byte, size_t bytes) {
  check(driver().cuMemsetD8Async(address_of(device), byte, bytes, stream_));
}

Graph Stream::capture(const std::function<void()>& enqueue) {
  check(driver().cuStreamBeginCapture(stream_, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL));
  CUgraph recorded = nullptr;
  std::exception_ptr failure;
  try {
    enqueue();
  } catch (...) {
    failure = std::current_exception();
  }
  const CUresult ended = driver().cuStreamEndCapture(stream_, &recorded);
  const std::unique_ptr<CUgraph_st, Release> owner(recorded);
  if (failure) std::rethrow_exception(failure);
  check(ended);

  CUgraphExec instance = nullptr;
  check(driver().cuGraphInstantiateWithFlags(&instance, recorded, 0));
  Graph graph(instance);
  check(driver().cuGraphUpload(instance, stream_));
  return graph;
}

void Stream::replay(const Graph& graph) { check(driver().cuGraphLaunch(graph.get(), stream_)); }

void Stream::record(const Event& event) { check(driver().cuEventRecord(event.get(), stream_)); }

void Stream::synchronize() { check(driver().cuStreamSynchronize(stream_)); }

}  // namespace warploom::cuda
