#include "cuda/gpu.h"

#include <array>
#include <cstdlib>
#include <map>
#include <memory>
#include <vector>

#include "base/error.h"
#include "base/log.h"

namespace warploom::cuda {
namespace {

thread_local const Gpu* current_gpu = nullptr;  // As the driver keeps a context for each thread.

std::string& wish() {
  static std::string kernels = [] {
    const char* value = std::getenv("WARPLOOM_KERNELS");
    return value != nullptr && *value != 0 ? value : "auto";
  }();
  return kernels;
}

}  // namespace

void Gpu::wish_for(std::string kernels) { wish() = std::move(kernels); }

std::string Gpu::description() const {
  return wish_ == "auto" ? name_ : fmt::format("{}, {} kernels", name_, wish_);
}

// Each card has a mutex of its own, so that several start at once.
const Gpu& Gpu::use(int index) {
  struct Entry {
    std::mutex mutex;
    std::unique_ptr<const Gpu> gpu;
  };
  static std::mutex mutex;
  static std::map<int, Entry> entries;
  std::unique_lock finding(mutex);
  Entry& entry = entries[index];
  finding.unlock();
  const std::scoped_lock starting(entry.mutex);
  if (!entry.gpu) entry.gpu.reset(new Gpu(index));
  entry.gpu->bind();
  return *entry.gpu;
}

const Gpu& Gpu::use() {
  if (current_gpu == nullptr) return use(0);
  current_gpu->bind();
  return *current_gpu;
}

void Gpu::bind() const {
  check(driver().cuCtxSetCurrent(context_));
  current_gpu = this;
}

void Gpu::reach(const Gpu& other) const {
  if (&other == this) return;
  bind();
  const CUresult result = driver().cuCtxEnablePeerAccess(other.context_, 0);
  if (result == CUDA_ERROR_PEER_ACCESS_UNSUPPORTED) {
    throw InputError("GPU {} cannot reach the memory of GPU {}; see `nvidia-smi topo -p2p r`",
                     index_, other.index_);
  }
  if (result != CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED) check(result);
}

Gpu::Gpu(int index) : index_(index), wish_(wish()) {
  const CUresult started = driver().cuInit(0);
  if (started == CUDA_ERROR_NO_DEVICE) {
    throw InputError("no GPU is visible; check CUDA_VISIBLE_DEVICES, or pass --device cpu");
  }
  check(started);
  int count = 0;
  check(driver().cuDeviceGetCount(&count));
  if (index >= count) {
    throw InputError(
        "there is no GPU {}, as {} are visible; lower the parallel sizes or set --devices", index,
        count);
  }
  CUdevice device = 0;
  check(driver().cuDeviceGet(&device, index));
  std::array<char, 256> name{};
  check(driver().cuDeviceGetName(name.data(), name.size(), device));
  name_ = name.data();

  const auto attribute = [&](CUdevice_attribute which) {
    int value = 0;
    check(driver().cuDeviceGetAttribute(&value, which, device));
    return value;
  };
  const CardKind card{name_,
                      10 * attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) +
                          attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR),
                      attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)};
  const auto [set, kernels, warning] = choose_kernels(built_kernel_sets(), card, wish_);
  if (!warning.empty()) log(LogLevel::kWarning, "{}", warning);
  kernels_ = kernels;
  multiprocessors_ = attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
  // Two transfers a cycle, of which some 90% carry data.
  memory_bytes_s_ = 0.9 * 2e3 * attribute(CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE) *
                    attribute(CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH) / 8;

  check(driver().cuDevicePrimaryCtxRetain(&context_, device));
  check(driver().cuCtxSetCurrent(context_));
  for (const void* image : set->images) load(image);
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
  bind();
  check(driver().cuMemGetInfo(&memory.free, &memory.total));
  return memory;
}

CUfunction Gpu::kernel(const std::string& name) const {
  const std::scoped_lock lock(mutex_);
  if (const auto found = ready_.find(name); found != ready_.end()) return found->second;
  if (name.ends_with("bfloat16") && !modules_.contains(name)) {
    throw InputError("{} does not multiply in bfloat16; use float16", description());
  }
  CUfunction function = nullptr;
  check(driver().cuModuleGetFunction(&function, modules_.at(name), name.c_str()));
  int fixed_bytes = 0;
  check(driver().cuFuncGetAttribute(&fixed_bytes, CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function));
  check(driver().cuFuncSetAttribute(function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                                    kernels_.shared_bytes - fixed_bytes));
  // Kernels overlap on a multiprocessor only if they divide its L1 cache alike.
  check(driver().cuFuncSetAttribute(function, CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT,
                                    CU_SHAREDMEM_CARVEOUT_MAX_SHARED));
  return ready_[name] = function;
}

}  // namespace warploom::cuda
