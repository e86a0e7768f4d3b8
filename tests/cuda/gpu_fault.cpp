// For LD_PRELOAD. Once the file GPU_FAULT_FILE exists, it runs a kernel that traps in the first
// GPU's primary context. Like any error in a kernel, that fails all of this process's work there.
#include <cuda.h>
#include <dlfcn.h>

#include <chrono>
#include <cstdlib>
#include <filesystem>
#include <thread>

namespace {

constexpr const char* kKernel =
    ".version 7.0\n.target sm_75\n.address_size 64\n.visible .entry fail() { trap; }";

void fail_once_there_is(const std::filesystem::path& file) {
  while (!std::filesystem::exists(file)) std::this_thread::sleep_for(std::chrono::milliseconds(5));
  void* driver = dlopen("libcuda.so.1", RTLD_NOW);
#define CALL(name) reinterpret_cast<decltype(&(name))>(dlsym(driver, #name))
  CUcontext context = nullptr;
  CUmodule module = nullptr;
  CUfunction kernel = nullptr;
  CALL(cuDevicePrimaryCtxRetain)(&context, 0);
  CALL(cuCtxSetCurrent)(context);
  CALL(cuModuleLoadData)(&module, kKernel);
  CALL(cuModuleGetFunction)(&kernel, module, "fail");
  CALL(cuLaunchKernel)(kernel, 1, 1, 1, 1, 1, 1, 0, nullptr, nullptr, nullptr);
}

[[gnu::constructor]] void start() {
  if (const char* file = std::getenv("GPU_FAULT_FILE")) {
    std::thread(fail_once_there_is, std::filesystem::path(file)).detach();
  }
}

}  // namespace
