// What a build without GPU kernels links in place of the CUDA back end.
#include "base/error.h"
#include "cuda/cuda_backend.h"
#include "cuda/devices.h"
#include "cuda/ops/regions.h"
#include "cuda/ops/run.h"
#include "cuda/sizer.h"

namespace warploom {
namespace {

constexpr const char* kReason =
    "this build has no GPU kernels; rebuild with `./dev build --cuda`, or pass --device cpu";

}  // namespace

std::optional<std::string> cuda_unavailable(int /*gpu*/) { return kReason; }

bool has_unfit_gpu() { return false; }

void wish_for_kernels(const std::string& /*kernels*/) {}

void check_cuda_link(int /*gpu*/, int /*other*/) { throw InputError("{}", kReason); }

void wait_for_gpu(int /*gpu*/) { throw InputError("{}", kReason); }

void copy_from_gpu(int /*gpu*/, const std::byte* /*from*/, std::span<std::byte> /*to*/) {
  throw InputError("{}", kReason);
}

std::unique_ptr<MeteredBackend> make_cuda_backend(const BackendOptions& /*options*/) {
  throw InputError("{}", kReason);
}

GpuCard visible_card(int /*gpu*/) { throw InputError("{}", kReason); }

std::unique_ptr<MeteredBackend> make_cuda_sizer(const BackendOptions& /*options*/,
                                                CardLedger& /*ledger*/) {
  throw InputError(
      "this build has no GPU kernels, so it cannot plan for a GPU; rebuild with `./dev build "
      "--cuda`");
}

void run_op(const OpCall& /*call*/) {
  throw Error("warploom.ops needs the GPU kernels, which this build leaves out");
}

void run_on_region(const RegionCall& /*call*/) { throw InputError("{}", kReason); }

void* allocate_in_region(size_t /*bytes*/, int /*gpu*/) { throw InputError("{}", kReason); }

void free_in_region(void* /*memory*/) {}

}  // namespace warploom
