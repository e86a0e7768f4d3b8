#include "cuda/devices.h"

#include "base/error.h"
#include "cuda/gpu.h"
#include "cuda/stream.h"

namespace warploom {

std::optional<std::string> cuda_unavailable(int gpu) {
  try {
    cuda::Gpu::use(gpu);
    return std::nullopt;
  } catch (const Error& error) {
    return error.what();
  }
}

bool has_unfit_gpu() {
  try {
    cuda::Gpu::use(0);
    return false;
  } catch (const UnfitGpuError&) {
    return true;
  } catch (const Error&) {
    return false;
  }
}

void wish_for_kernels(const std::string& kernels) { cuda::Gpu::wish_for(kernels); }

void check_cuda_link(int gpu, int other) {
  const cuda::Gpu& there = cuda::Gpu::use(other);
  cuda::Gpu::use(gpu).reach(there);
}

void wait_for_gpu(int gpu) {
  const cuda::ContextScope context(gpu);
  cuda::check(cuda::driver().cuCtxSynchronize());
}

void copy_from_gpu(int gpu, const std::byte* from, std::span<std::byte> to) {
  const cuda::ContextScope context(gpu);
  cuda::Stream stream(nullptr);
  stream.download(to.data(), from, to.size());
  stream.synchronize();
}

}  // namespace warploom
