#include "stand_in.h"

#include <cuda.h>
#include <sys/mman.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <functional>
#include <map>
#include <mutex>
#include <utility>
#include <vector>

#include "base/dtype.h"
#include "base/math.h"
#include "cuda/kernels/rows.h"

using namespace warploom;

namespace {

constexpr size_t kPageBytes = 64 << 10;
constexpr size_t kSpaceBytes = size_t{8} << 30;
constexpr CUresult kInvalid = CUDA_ERROR_INVALID_VALUE;

cuda::StandIn settings;
std::mutex mutex;
char* const kSpace = static_cast<char*>(
    mmap(nullptr, kSpaceBytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
size_t reserved_bytes = 0;
std::map<CUdeviceptr, size_t> mapped;
std::map<CUstream, std::vector<std::function<void()>>> queues;
thread_local int contexts = 0;

char* at(CUdeviceptr address) { return reinterpret_cast<char*>(address); }
CUdeviceptr address_of(const void* data) { return reinterpret_cast<CUdeviceptr>(data); }
bool is_device(CUdeviceptr address) { return address - address_of(kSpace) < kSpaceBytes; }

bool holds(CUdeviceptr address, size_t bytes) {
  auto block = mapped.upper_bound(address);
  if (block == mapped.begin()) return false;
  --block;
  return address + bytes <= block->first + block->second;
}

template <typename T, typename Value>
CUresult give(T* out, Value value) {
  *out = static_cast<T>(value);
  return CUDA_SUCCESS;
}

CUresult in_context(const std::function<CUresult()>& call) {
  const std::scoped_lock lock(mutex);
  return contexts > 0 ? call() : CUDA_ERROR_INVALID_CONTEXT;
}

CUresult enqueue(CUstream stream, std::function<void()> work) {
  queues[stream].push_back(std::move(work));
  return CUDA_SUCCESS;
}

CUresult drain(CUstream stream) {
  for (const auto& work : std::exchange(queues[stream], {})) work();
  return CUDA_SUCCESS;
}

CUresult copy(CUdeviceptr to, size_t to_pitch, CUdeviceptr from, size_t from_pitch, size_t bytes,
              size_t rows, CUstream stream) {
  const auto fits = [&](CUdeviceptr first, size_t pitch) {
    return pitch >= bytes && (!is_device(first) || holds(first, (rows - 1) * pitch + bytes));
  };
  return in_context([&] {
    if (rows == 0 || !fits(to, to_pitch) || !fits(from, from_pitch)) return kInvalid;
    return enqueue(stream, [=] {
      for (size_t row = 0; row < rows; ++row) {
        std::memcpy(at(to + row * to_pitch), at(from + row * from_pitch), bytes);
      }
    });
  });
}

void quantize(const cuda::QuantizeParams& p, size_t rows) {
  std::vector<float> values(p.width);
  for (size_t row = 0; row < rows; ++row) {
    convert(static_cast<const char*>(p.values) + 2 * row * p.stride, DType::kBFloat16,
            values.data(), DType::kFloat32, p.width);
    float largest = 0;
    for (const float value : values) largest = std::max(largest, std::abs(value));
    const float scale = p.codes.scales[row] = float8_scale(largest);
    for (float& value : values) value *= 1 / scale;
    convert(values.data(), DType::kFloat32, p.codes.data + row * p.codes.stride, DType::kFloat8,
            p.width);
  }
}

}  // namespace

cuda::StandIn& cuda::stand_in() { return settings; }

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
// clang-format off
CUresult cuInit(unsigned) { return CUDA_SUCCESS; }
CUresult cuDriverGetVersion(int* version) { return give(version, CUDA_VERSION); }
CUresult cuDeviceGetCount(int* count) { return give(count, 1); }
CUresult cuDeviceGet(CUdevice* device, int index) { return give(device, index); }
CUresult cuDeviceGetName(char* name, int, CUdevice) { return give(name, 0); }
CUresult cuDevicePrimaryCtxRetain(CUcontext*, CUdevice) { return CUDA_SUCCESS; }
CUresult cuCtxSetCurrent(CUcontext) { return give(&contexts, std::max(contexts, 1)); }
CUresult cuCtxPushCurrent(CUcontext) { return give(&contexts, contexts + 1); }
CUresult cuCtxPopCurrent(CUcontext*) { return give(&contexts, contexts - 1); }
CUresult cuModuleLoadData(CUmodule*, const void*) { return CUDA_SUCCESS; }
CUresult cuModuleGetFunctionCount(unsigned* count, CUmodule) { return give(count, 1); }
CUresult cuModuleEnumerateFunctions(CUfunction*, unsigned, CUmodule) { return CUDA_SUCCESS; }
CUresult cuModuleGetFunction(CUfunction*, CUmodule, const char*) { return CUDA_SUCCESS; }
CUresult cuFuncGetName(const char** name, CUfunction) { return give(name, "quantize_bfloat16"); }
CUresult cuFuncGetAttribute(int* value, CUfunction_attribute, CUfunction) { return give(value, 0); }
CUresult cuFuncSetAttribute(CUfunction, CUfunction_attribute, int) { return CUDA_SUCCESS; }
CUresult cuStreamCreate(CUstream* stream, unsigned) { return give(stream, std::malloc(1)); }
CUresult cuStreamDestroy(CUstream stream) { std::free(stream); return CUDA_SUCCESS; }
CUresult cuMemFreeHost(void* memory) { std::free(memory); return CUDA_SUCCESS; }
CUresult cuMemGetInfo(size_t* free, size_t*) { return give(free, 0); }
CUresult cuMemRelease(CUmemGenericAllocationHandle) { return CUDA_SUCCESS; }
CUresult cuMemAddressFree(CUdeviceptr at, size_t) { return holds(at, 1) ? kInvalid : CUDA_SUCCESS; }
// clang-format on

// A Hopper, on which some set of every build runs.
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice) {
  return give(value, which == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR ? 0 : 9);
}

CUresult cuStreamSynchronize(CUstream stream) {
  return in_context([&] { return drain(stream); });
}

CUresult cuCtxSynchronize() {
  return in_context([] {
    for (const auto& queue : queues) drain(queue.first);
    return CUDA_SUCCESS;
  });
}

CUresult cuMemAllocHost(void** memory, size_t bytes) {
  return in_context([&] { return give(memory, std::memset(std::malloc(bytes), 0xC3, bytes)); });
}

CUresult cuMemGetAllocationGranularity(size_t* bytes, const CUmemAllocationProp*,
                                       CUmemAllocationGranularity_flags) {
  return give(bytes, kPageBytes);
}

CUresult cuMemAddressReserve(CUdeviceptr* address, size_t bytes, size_t, CUdeviceptr,
                             unsigned long long) {
  return in_context([&] {
    if (bytes == 0 || bytes % kPageBytes != 0) return kInvalid;
    return give(address,
                address_of(kSpace) + std::exchange(reserved_bytes, reserved_bytes + bytes));
  });
}

CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t bytes, const CUmemAllocationProp*,
                     unsigned long long) {
  const bool fits = settings.used_bytes + bytes <= settings.limit_bytes;
  return fits || settings.runs_short_late ? give(handle, bytes) : CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult cuMemMap(CUdeviceptr address, size_t bytes, size_t, CUmemGenericAllocationHandle handle,
                  unsigned long long) {
  return in_context([&] {
    if (handle != bytes || !mapped.emplace(address, bytes).second) return kInvalid;
    return give(&settings.used_bytes, settings.used_bytes + bytes);
  });
}

CUresult cuMemSetAccess(CUdeviceptr address, size_t bytes, const CUmemAccessDesc*, size_t) {
  return in_context([&] {
    if (settings.used_bytes > settings.limit_bytes) return CUDA_ERROR_OUT_OF_MEMORY;
    if (!holds(address, bytes)) return kInvalid;
    mprotect(at(address), bytes, PROT_READ | PROT_WRITE);
    std::memset(at(address), 0xA5, bytes);
    return CUDA_SUCCESS;
  });
}

CUresult cuMemUnmap(CUdeviceptr address, size_t bytes) {
  return in_context([&] {
    if (!holds(address, bytes) || mapped.erase(address) == 0) return kInvalid;
    madvise(at(address), bytes, MADV_DONTNEED);
    mprotect(at(address), bytes, PROT_NONE);
    return give(&settings.used_bytes, settings.used_bytes - bytes);
  });
}

CUresult cuMemAlloc(CUdeviceptr* address, size_t bytes) {
  CUresult result = cuMemAddressReserve(address, round_up(bytes, kPageBytes), 0, 0, 0);
  if (result == CUDA_SUCCESS) result = cuMemMap(*address, bytes, 0, bytes, 0);
  if (result == CUDA_SUCCESS) result = cuMemSetAccess(*address, bytes, nullptr, 0);
  if (result == CUDA_ERROR_OUT_OF_MEMORY) cuMemUnmap(*address, bytes);
  return result;
}

CUresult cuMemFree(CUdeviceptr address) { return cuMemUnmap(address, mapped.at(address)); }

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t bytes, CUstream stream) {
  return is_device(to) ? copy(to, bytes, address_of(from), bytes, bytes, 1, stream) : kInvalid;
}

CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t bytes, CUstream stream) {
  return is_device(from) ? copy(address_of(to), bytes, from, bytes, bytes, 1, stream) : kInvalid;
}

CUresult cuMemcpy2DAsync(const CUDA_MEMCPY2D* runs, CUstream stream) {
  return copy(runs->dstDevice, runs->dstPitch, runs->srcDevice, runs->srcPitch, runs->WidthInBytes,
              runs->Height, stream);
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char byte, size_t bytes, CUstream stream) {
  return in_context([&] {
    return holds(to, bytes) ? enqueue(stream, [=] { std::memset(at(to), byte, bytes); }) : kInvalid;
  });
}

// The kernel loads 16 bytes at a time, and stores 8.
CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction, void** arguments, void**) {
  const auto p = *static_cast<const cuda::QuantizeParams*>(arguments[0]);
  const size_t rows = config->gridDimX;
  const auto fits = [&](const void* data, size_t row_bytes, size_t unit) {
    return (address_of(data) | row_bytes) % unit == 0 && holds(address_of(data), rows * row_bytes);
  };
  return in_context([&] {
    const bool is_valid = p.codes.by_rows && fits(p.values, 2 * p.stride, 16) &&
                          fits(p.codes.data, p.codes.stride, 8) && fits(p.codes.scales, 4, 4);
    return is_valid ? enqueue(config->hStream, [=] { quantize(p, rows); }) : kInvalid;
  });
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
