// What a build without GPU kernels links in place of the CUDA back end.
#include "base/error.h"
#include "cuda/cuda_backend.h"

namespace warploom {
namespace {

constexpr const char* kReason =
    "this build has no GPU kernels; rebuild with `./dev build --cuda`, or pass --device cpu";

}  // namespace

std::optional<std::string> cuda_unavailable() { return kReason; }

std::unique_ptr<Backend> make_cuda_backend(const BackendOptions& /*options*/) {
  throw InputError("{}", kReason);
}

}  // namespace warploom
