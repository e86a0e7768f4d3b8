#include "cuda/gpu.h"

#include <array>
#include <vector>

#include "base/error.h"
#include "cuda/kernel_images.h"

namespace warploom::cuda {

const Gpu& Gpu::use() {
  static const Gpu gpu;
  check(driver().cuCtxSetCurrent(gpu.context_));
  return gpu;
}

Gpu::Gpu() {
  const CUresult started = driver().cuInit(0);
  if (started == CUDA_ERROR_NO_DEVICE) {
    throw InputError("no GPU is visible; check CUDA_VISIBLE_DEVICES, or pass --device cpu");
  }
  check(started);
  CUdevice device = 0;
  check(driver().cuDeviceGet(&device, 0));
  std::array<char, 256> name{};
  check(driver().cuDeviceGetName(name.data(), name.size(), device));
  name_ = name.data();

  const auto attribute = [&](CUdevice_attribute which) {
    int value = 0;
    check(driver().cuDeviceGetAttribute(&value, which, device));
    return value;
  };
  if (attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) != 9) {
    throw InputError("our kernels need a Hopper GPU (H100, H200) and this is {}; pass --device cpu",
                     name_);
  }
  multiprocessors_ = attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
  // Two transfers a cycle, of which some 90% carry data.
  memory_bytes_s_ = 0.9 * 2e3 * attribute(CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE) *
                    attribute(CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH) / 8;
  block_shared_bytes_ = attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN);

  check(driver().cuDevicePrimaryCtxRetain(&context_, device));
  check(driver().cuCtxSetCurrent(context_));
  for (const void* image : kernel_images()) load(image);
}

void Gpu::load(const void* image) {
  CUmodule module = nullptr;
  check(driver().cuModuleLoadData(&module, image));
  unsigned count = 0;
  check(driver().cuModuleGetFunctionCount(&count, module));
  std::vector<CUfunction> functions(count);
  check(driver().cuModuleEnumerateFunctions(functions.data(), count, module));
  for (CUfunction function : functions) {
    const char* name = nullptr;
    check(driver().cuFuncGetName(&name, function));
    modules_[name] = module;
  }
}

Gpu::Memory Gpu::memory() const {
  Memory memory{};
  check(driver().cuCtxSetCurrent(context_));
  check(driver().cuMemGetInfo(&memory.free, &memory.total));
  return memory;
}

CUfunction Gpu::kernel(const std::string& name) const {
  const std::scoped_lock lock(mutex_);
  if (const auto found = ready_.find(name); found != ready_.end()) return found->second;
  CUfunction function = nullptr;
  check(driver().cuModuleGetFunction(&function, modules_.at(name), name.c_str()));
  int fixed_bytes = 0;
  check(driver().cuFuncGetAttribute(&fixed_bytes, CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function));
  check(driver().cuFuncSetAttribute(function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                                    block_shared_bytes_ - fixed_bytes));
  // Kernels overlap on a multiprocessor only if they divide its L1 cache alike.
  check(driver().cuFuncSetAttribute(function, CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT,
                                    CU_SHAREDMEM_CARVEOUT_MAX_SHARED));
  return ready_[name] = function;
}

}  // namespace warploom::cuda
