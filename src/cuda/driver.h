// The CUDA driver, opened at run time, and owners for what it hands out.
#pragma once

#include <cuda.h>

#include <cstddef>
#include <memory>
#include <source_location>

namespace warploom::cuda {

#define WARPLOOM_DRIVER_CALLS(X)   \
  X(cuCtxEnablePeerAccess)         \
  X(cuCtxPopCurrent)               \
  X(cuCtxPushCurrent)              \
  X(cuCtxSetCurrent)               \
  X(cuCtxSynchronize)              \
  X(cuDeviceGet)                   \
  X(cuDeviceGetAttribute)          \
  X(cuDeviceGetCount)              \
  X(cuDeviceGetName)               \
  X(cuDevicePrimaryCtxRetain)      \
  X(cuDriverGetVersion)            \
  X(cuEventCreate)                 \
  X(cuEventDestroy)                \
  X(cuEventElapsedTime)            \
  X(cuEventRecord)                 \
  X(cuEventSynchronize)            \
  X(cuFuncGetAttribute)            \
  X(cuFuncGetName)                 \
  X(cuFuncSetAttribute)            \
  X(cuGetErrorString)              \
  X(cuGraphDestroy)                \
  X(cuGraphExecDestroy)            \
  X(cuGraphInstantiateWithFlags)   \
  X(cuGraphLaunch)                 \
  X(cuGraphUpload)                 \
  X(cuInit)                        \
  X(cuIpcCloseMemHandle)           \
  X(cuIpcGetMemHandle)             \
  X(cuIpcOpenMemHandle)            \
  X(cuLaunchKernelEx)              \
  X(cuMemAddressFree)              \
  X(cuMemAddressReserve)           \
  X(cuMemAlloc)                    \
  X(cuMemAllocHost)                \
  X(cuMemCreate)                   \
  X(cuMemFree)                     \
  X(cuMemFreeHost)                 \
  X(cuMemGetAllocationGranularity) \
  X(cuMemGetInfo)                  \
  X(cuMemMap)                      \
  X(cuMemRelease)                  \
  X(cuMemSetAccess)                \
  X(cuMemUnmap)                    \
  X(cuMemcpy2DAsync)               \
  X(cuMemcpyDtoHAsync)             \
  X(cuMemcpyHtoDAsync)             \
  X(cuMemsetD8Async)               \
  X(cuModuleEnumerateFunctions)    \
  X(cuModuleGetFunction)           \
  X(cuModuleGetFunctionCount)      \
  X(cuModuleLoadData)              \
  X(cuStreamBeginCapture)          \
  X(cuStreamCreate)                \
  X(cuStreamDestroy)               \
  X(cuStreamEndCapture)            \
  X(cuStreamSynchronize)           \
  X(cuTensorMapEncodeTiled)

struct Driver {
#define WARPLOOM_DECLARE(call) decltype(&::call) call;  // NOLINT(bugprone-macro-parentheses)
  WARPLOOM_DRIVER_CALLS(WARPLOOM_DECLARE)
#undef WARPLOOM_DECLARE
};

// Throws InputError when there is no driver, or one too old for our kernels.
const Driver& driver();

// Throws Error unless `result` is success.
void check(CUresult result, std::source_location where = std::source_location::current());

// Kernels and the driver spell a device address differently.
inline CUdeviceptr address_of(const void* device) { return reinterpret_cast<CUdeviceptr>(device); }

struct Release {
  void operator()(CUstream stream) const { driver().cuStreamDestroy(stream); }
  void operator()(CUevent event) const { driver().cuEventDestroy(event); }
  void operator()(CUgraph graph) const { driver().cuGraphDestroy(graph); }
  void operator()(CUgraphExec graph) const { driver().cuGraphExecDestroy(graph); }
};
struct FreeDevice {
  void operator()(std::byte* memory) const { driver().cuMemFree(address_of(memory)); }
};
struct FreePinned {
  void operator()(std::byte* memory) const { driver().cuMemFreeHost(memory); }
};

using Event = std::unique_ptr<CUevent_st, Release>;
using Graph = std::unique_ptr<CUgraphExec_st, Release>;
using DeviceMemory = std::unique_ptr<std::byte, FreeDevice>;
using PinnedMemory = std::unique_ptr<std::byte, FreePinned>;  // Kernels can address it too.

// Makes a GPU's primary context current while it lives, whatever the card and the thread.
class ContextScope {
 public:
  explicit ContextScope(int gpu);
  ContextScope(const ContextScope&) = delete;
  ContextScope& operator=(const ContextScope&) = delete;
  ~ContextScope();
};

Event make_event();                          // Waiting for it sleeps.
DeviceMemory allocate_device(size_t bytes);  // Throws InputError when the GPU is full.
PinnedMemory allocate_pinned(size_t bytes);
[[noreturn]] void refuse_allocation(size_t bytes);  // As allocate_device does.

}  // namespace warploom::cuda
