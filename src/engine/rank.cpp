// The one place that names the back ends.
#include "engine/rank.h"

#include <optional>
#include <utility>

#include "base/error.h"
#include "base/log.h"
#include "cpu/cpu_backend.h"
#include "cuda/cuda_backend.h"

namespace warploom {
namespace {

struct OpenDevice {
  Device device;
  BackendOptions options;
  std::unique_ptr<Backend> backend;
};

// Nothing if the CPU is to run the model instead.
std::optional<OpenDevice> open_gpu(const EngineOptions& options, const ModelInfo& model) {
  if (options.device == Device::kCpu) return std::nullopt;
  const bool required = options.device == Device::kCuda;
  if (options.quantization == Quantization::kInt8) {
    if (!required) return std::nullopt;
    throw InputError(
        "--quantization int8 runs only on the CPU; use --quantization fp8 or --device cpu");
  }
  if (const auto reason = cuda_unavailable()) {
    if (required) throw InputError("--device cuda cannot be used: {}", *reason);
    return std::nullopt;
  }
  if (options.parallelism.ranks() > 1) {
    throw InputError("several ranks run only on CPUs; pass --device cpu, or use one GPU");
  }
  const BackendOptions planned = plan_backend(options, model, Device::kCuda);
  try {
    return OpenDevice{Device::kCuda, planned, make_cuda_backend(planned)};
  } catch (const InputError& error) {
    if (required) throw;
    log(LogLevel::kWarning, "running on the CPU, as the GPU cannot run this model: {}",
        error.what());
    return std::nullopt;
  }
}

OpenDevice open_device(const EngineOptions& options, const ModelInfo& model, const Peers& peers) {
  if (auto gpu = open_gpu(options, model)) return std::move(*gpu);
  BackendOptions planned = plan_backend(options, model, Device::kCpu);
  planned.peers = peers;
  return {Device::kCpu, planned, make_cpu_backend(planned)};
}

}  // namespace

Rank::Rank(const EngineOptions& options, const Model& model, const Peers& peers) {
  auto [device, planned, backend] = open_device(options, model.info(), peers);
  backend_ = std::move(backend);
  check_weights_fit(model.info(), planned.dtype, options.quantization, device,
                    backend_->free_bytes());
  decoder_ = model.load(*backend_, options.quantization);
  plan_ = {.dtype = planned.dtype,
           .cache_dtype = planned.cache_dtype(),
           .limits = planned.limits,
           .cache = plan_cache(options, planned, device, backend_->free_bytes()),
           .steps_in_flight = backend_->steps_in_flight(),
           .prompt_context_tokens = backend_->prompt_context_tokens(),
           .row_tile = backend_->row_tile()};
}

void Rank::start(int pages) {
  backend_->start(pages, [&decoder = *decoder_] { decoder.forward(); });
}

}  // namespace warploom
