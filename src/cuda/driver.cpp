#include "cuda/driver.h"

#include <filesystem>

#include "base/error.h"
#include "base/shared_library.h"
#include "cuda/kernel_sets.h"

namespace warploom::cuda {
namespace {

constexpr SharedLibrary kLibrary{"libcuda.so.1", "there is no NVIDIA driver here",
                                 "install one, or pass --device cpu", "nvcuda.dll"};

template <typename Call>
void find(Call*& call, const char* symbol) {
  call = kLibrary.find<Call>(symbol);
}

Driver open_driver() {
  Driver table{};
  int version = 0;
  find(table.cuDriverGetVersion, "cuDriverGetVersion");
  table.cuDriverGetVersion(&version);
  static_assert(CUDA_VERSION / 1000 == kCudaMajor);
  check_driver_version(version);
  // cuda.h renames a call to its current version by macro, so the name is quoted after expansion.
#define WARPLOOM_QUOTE(symbol) #symbol
#define WARPLOOM_FIND(call) find(table.call, WARPLOOM_QUOTE(call));
  WARPLOOM_DRIVER_CALLS(WARPLOOM_FIND)
  return table;
}

}  // namespace

const Driver& driver() {
  static const Driver table = open_driver();
  return table;
}

void check(CUresult result, std::source_location where) {
  if (result == CUDA_SUCCESS) return;
  const char* text = nullptr;
  driver().cuGetErrorString(result, &text);
  throw Error("CUDA error {}: {} ({}:{})", static_cast<int>(result),
              text != nullptr ? text : "unknown",
              std::filesystem::path(where.file_name()).filename().string(), where.line());
}

ContextScope::ContextScope(int gpu) {
  CUdevice device = 0;
  CUcontext context = nullptr;
  check(driver().cuInit(0));
  check(driver().cuDeviceGet(&device, gpu));
  check(driver().cuDevicePrimaryCtxRetain(&context, device));  // For the life of the process.
  check(driver().cuCtxPushCurrent(context));
}

ContextScope::~ContextScope() {
  CUcontext context = nullptr;
  driver().cuCtxPopCurrent(&context);
}

Event make_event() {
  CUevent event = nullptr;
  check(driver().cuEventCreate(&event, CU_EVENT_DISABLE_TIMING | CU_EVENT_BLOCKING_SYNC));
  return Event(event);
}

DeviceMemory allocate_device(size_t bytes) {
  CUdeviceptr address = 0;
  const CUresult result = driver().cuMemAlloc(&address, bytes);
  if (result == CUDA_ERROR_OUT_OF_MEMORY) refuse_allocation(bytes);
  check(result);
  return DeviceMemory(reinterpret_cast<std::byte*>(address));  // NOLINT(performance-no-int-to-ptr)
}

PinnedMemory allocate_pinned(size_t bytes) {
  void* memory = nullptr;
  check(driver().cuMemAllocHost(&memory, bytes));
  return PinnedMemory(static_cast<std::byte*>(memory));
}

void refuse_allocation(size_t bytes) {
  throw InputError(
      "the GPU has no room for another {:.1f} MB; free some of its memory, or lower "
      "--max-num-batched-tokens, --max-num-seqs or --kv-cache-tokens",
      static_cast<double>(bytes) / 1e6);
}

}  // namespace warploom::cuda
