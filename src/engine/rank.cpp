// The one place that chooses a back end.
#include "engine/rank.h"

#include <algorithm>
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

int gpu_of(const EngineOptions& options, int local_rank) {
  if (!options.devices.empty()) return options.devices[local_rank];
  const int local_ranks = options.parallelism.ranks() / options.launch.processes;
  return options.launch.index_on_this_host * local_ranks + local_rank;
}

// Nothing if the CPU is to run the model instead. Several ranks cannot each choose for themselves,
// so they take GPUs if the machine has any.
std::optional<OpenDevice> open_gpu(const EngineOptions& options, const ModelInfo& model,
                                   const Peers& peers, int local_rank) {
  if (options.device == Device::kCpu) return std::nullopt;
  bool required = options.device == Device::kCuda || !options.devices.empty();
  if (options.quantization == Quantization::kInt8) {
    if (!required) return std::nullopt;
    throw InputError(
        "--quantization int8 runs only on the CPU; use --quantization fp8 or --device cpu");
  }
  const int gpu = gpu_of(options, local_rank);
  if (const auto reason = cuda_unavailable(gpu)) {
    if (!required && cuda_unavailable()) return std::nullopt;
    throw InputError("--device cuda cannot be used: {}", *reason);
  }
  required = required || options.parallelism.ranks() > 1;
  // Before the weights load, which may take minutes.
  if (const Group& group = peers.sharing_layers(); group.size() > 1 && group.is_local()) {
    for (const int other : group.local_ranks()) check_cuda_link(gpu, gpu_of(options, other));
  }
  BackendOptions planned = plan_backend(options, model, Device::kCuda);
  planned.gpu = gpu;
  planned.gpu_sharers = std::max(static_cast<int>(std::ranges::count(options.devices, gpu)), 1);
  planned.peers = peers;
  try {
    return OpenDevice{Device::kCuda, planned, make_cuda_backend(planned)};
  } catch (const InputError& error) {
    if (required) throw;
    log(LogLevel::kWarning, "running on the CPU, as the GPU cannot run this model: {}",
        error.what());
    return std::nullopt;
  }
}

OpenDevice open_device(const EngineOptions& options, const ModelInfo& model, const Peers& peers,
                       int local_rank) {
  if (auto gpu = open_gpu(options, model, peers, local_rank)) return std::move(*gpu);
  BackendOptions planned = plan_backend(options, model, Device::kCpu);
  planned.peers = peers;
  return {Device::kCpu, planned, make_cpu_backend(planned)};
}

}  // namespace

Rank::Rank(const EngineOptions& options, const Model& model, const Peers& peers, int local_rank) {
  auto [device, planned, backend] = open_device(options, model.info(), peers, local_rank);
  backend_ = std::move(backend);
  check_weights_fit(model.info(), planned.dtype, options.quantization, device,
                    backend_->free_bytes());
  decoder_ = model.load(*backend_, options.quantization);
  plan_ = {.dtype = planned.dtype,
           .cache_dtype = planned.cache_dtype(),
           .limits = planned.limits,
           .adapters = planned.adapters,
           .cache = plan_cache(options, planned, device, backend_->free_bytes()),
           .steps_in_flight = backend_->steps_in_flight(),
           .prompt_context_tokens = backend_->prompt_context_tokens(),
           .row_tile = backend_->row_tile(),
           .draft_rows = draft_rows(device)};
}

void Rank::start(int pages) {
  backend_->start(pages, [&decoder = *decoder_] { decoder.forward(); });
}

}  // namespace warploom
