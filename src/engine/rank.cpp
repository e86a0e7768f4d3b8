// The one place that chooses a back end.
#include "engine/rank.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "base/error.h"
#include "base/log.h"
#include "cpu/cpu_backend.h"
#include "cuda/cuda_backend.h"
#include "cuda/devices.h"
#include "engine/drafter.h"
#include "engine/option_checks.h"

namespace warploom {
namespace {

struct OpenDevice {
  Device device;
  BackendOptions options;
  std::unique_ptr<MeteredBackend> backend;
};

std::unique_ptr<MeteredBackend> make_backend(Device device, const BackendOptions& options,
                                             Rehearsal* rehearsal) {
  if (device == Device::kCpu) {
    return rehearsal != nullptr ? make_cpu_sizer(options) : make_cpu_backend(options);
  }
  if (rehearsal == nullptr) return make_cuda_backend(options);
  CardLedger& ledger = rehearsal->ledger;
  ledger.card = rehearsal->card ? *rehearsal->card : visible_card(options.gpu);
  return make_cuda_sizer(options, ledger);
}

int gpu_of(const EngineOptions& options, int local_rank) {
  if (!options.devices.empty()) return options.devices[local_rank];
  const int local_ranks = options.parallelism.ranks() / options.launch.processes;
  return options.launch.index_on_this_host * local_ranks + local_rank;
}

// Nothing if the CPU is to run the model instead. Several ranks cannot each choose for themselves,
// so they take GPUs if the machine has any.
std::optional<OpenDevice> open_gpu(const EngineOptions& options, const ModelInfo& model,
                                   const Peers& peers, int local_rank, Rehearsal* rehearsal) {
  if (options.device == Device::kCpu) return std::nullopt;
  bool required = options.device == Device::kCuda || !options.devices.empty();
  if (options.quantization == Quantization::kInt8) {
    if (!required) return std::nullopt;
    throw InputError(
        "--quantization int8 runs only on the CPU; use --quantization fp8 or --device cpu");
  }
  const int gpu = gpu_of(options, local_rank);
  const bool is_here = rehearsal == nullptr || !rehearsal->card;
  if (const auto reason = is_here ? cuda_unavailable(gpu) : std::nullopt) {
    if (!required && cuda_unavailable()) {
      if (has_unfit_gpu()) log(LogLevel::kWarning, "running on the CPU, as {}", *reason);
      return std::nullopt;
    }
    throw InputError("--device cuda cannot be used: {}", *reason);
  }
  required = required || options.parallelism.ranks() > 1;
  // Before the weights load, which may take minutes.
  if (const Group& group = peers.sharing_layers();
      is_here && group.size() > 1 && group.is_local()) {
    for (const int other : group.local_ranks()) check_cuda_link(gpu, gpu_of(options, other));
  }
  const GpuCard card = is_here ? visible_card(gpu) : *rehearsal->card;
  BackendOptions planned = plan_backend(options, model, Device::kCuda, card.total_bytes);
  if (!card.shape.kernels.has_bfloat16() && !options.dtype && !model.outgrows_float16) {
    planned.dtype = DType::kFloat16;
  }
  planned.gpu = gpu;
  planned.gpu_sharers = std::max(static_cast<int>(std::ranges::count(options.devices, gpu)), 1);
  planned.peers = peers;
  try {
    return OpenDevice{Device::kCuda, planned, make_backend(Device::kCuda, planned, rehearsal)};
  } catch (const InputError& error) {
    if (required) throw;
    log(LogLevel::kWarning, "running on the CPU, as the GPU cannot run this model: {}",
        error.what());
    return std::nullopt;
  }
}

OpenDevice open_device(const EngineOptions& options, const ModelInfo& model, const Peers& peers,
                       int local_rank, Rehearsal* rehearsal) {
  if (auto gpu = open_gpu(options, model, peers, local_rank, rehearsal)) return std::move(*gpu);
  BackendOptions planned = plan_backend(options, model, Device::kCpu);
  planned.peers = peers;
  return {Device::kCpu, planned, make_backend(Device::kCpu, planned, rehearsal)};
}

}  // namespace

DevicePlan plan_of_all(std::span<const DevicePlan> ranks) {
  DevicePlan all = ranks.front();
  for (int rank = 0; const auto& [plan, device] : ranks) {
    if (device != all.device) {  // Or their bits would differ.
      throw InputError(
          "rank 0 runs on {} and rank {} on {}; make them alike with --threads and "
          "WARPLOOM_CPU_ISA",
          all.device, rank, device);
    }
    all.plan.cache = common_plan(all.plan.cache, plan.cache);
    ++rank;
  }
  if (ranks.size() > 1) all.device = fmt::format("{} ranks of {}", ranks.size(), all.device);
  return all;
}

Rank::Rank(const EngineOptions& options, const Model& model, const Peers& peers, int local_rank,
           Rehearsal* rehearsal) {
  check_model_options(options, model.info());
  const std::optional<Model> drafter = open_drafter(options, model, peers);
  auto [device, planned, backend] =
      open_device(options, model.info(), peers, local_rank, rehearsal);
  backend_ = std::move(backend);
  check_weights_fit(model.info(), planned.dtype, options.quantization, device,
                    backend_->free_bytes());
  decoder_ = model.load(*backend_, conversion_for(options.quantization, device == Device::kCuda));
  MemoryUse memory = backend_->memory_use();
  if (drafter) load_drafter(options, *drafter, device, planned, rehearsal);
  size_t free_bytes = backend_->free_bytes();
  if (drafting_) {
    free_bytes -= std::min(free_bytes, drafting_->backend->bytes_to_start());
    const auto [weights, scratch] = drafting_->backend->memory_use();
    memory = {memory.weights + weights, memory.scratch + scratch};
  }
  const CacheSpec drafted = drafter ? plan_drafter(drafter->info(), planned).cache : CacheSpec{};
  plan_ = {.dtype = planned.dtype,
           .cache_dtype = planned.cache_dtype(),
           .limits = planned.limits,
           .adapters = planned.adapters,
           .cache = plan_cache(options, planned, device, free_bytes, drafted),
           .steps_in_flight = backend_->steps_in_flight(),
           .prompt_context_tokens = backend_->prompt_context_tokens(),
           .row_tile = backend_->row_tile(),
           .draft_rows = draft_rows(device),
           .memory = memory,
           .page_bytes = page_bytes_of(planned, drafted),
           .state_bytes = planned.cache.state_bytes()};
}

void Rank::load_drafter(const EngineOptions& options, const Model& model, Device device,
                        const BackendOptions& target, Rehearsal* rehearsal) {
  const ModelInfo& info = model.info();
  const BackendOptions planned = plan_drafter(info, target);
  // Its attention reads a matrix that is written in parts.
  const Quantization quantization =
      options.speculate == Speculation::kEagle3 ? Quantization::kNone : options.quantization;
  check_weights_fit(info, planned.dtype, quantization, device, backend_->free_bytes());
  Drafting& own = drafting_.emplace(Drafting{});
  own.backend = make_backend(device, planned, rehearsal);
  own.decoder = model.load(*own.backend, conversion_for(quantization, device == Device::kCuda),
                           decoder_.get());
  own.readable_tokens = info.target_tokens.empty() ? info.vocabulary : target.vocabulary;
  own.target_tokens = info.target_tokens;
  for (auto token = static_cast<TokenId>(own.target_tokens.size()); token < info.vocabulary;
       ++token) {
    own.target_tokens.push_back(std::min(token, target.vocabulary - 1));
  }
}

void Rank::start(const CachePlan& cache) {
  if (cache.states > 0) backend_->allocate_states(cache.states);
  backend_->start(cache.pages, [&decoder = *decoder_] { decoder.forward(); });
  if (!drafting_) return;
  drafting_->backend->start(cache.pages, [&decoder = *drafting_->decoder] { decoder.forward(); });
}

CachePorts Rank::open_caches() const {
  CachePorts ports;
  ports.push_back(backend_->open_cache());
  if (plan_.cache.states > 0) ports.push_back(backend_->open_states());
  return ports;
}

void Rank::submit(const Step& step) {
  if (!step.drafts) return backend_->submit(step);
  Drafting& own = drafting_.value();
  own.step = step;
  for (TokenId& token : own.step.tokens) token = std::min(token, own.readable_tokens - 1);
  const auto is_known = [&](const LogitBias& bias) { return bias.token < own.readable_tokens; };
  for (StepOutput& output : own.step.outputs) {
    const auto biases = std::span(own.step.biases).subspan(output.first_bias, output.biases);
    output.biases -= static_cast<int32_t>(std::ranges::partition(biases, is_known).size());
  }
  own.is_running = true;
  own.backend->submit(own.step);
}

std::span<const SampleResult> Rank::wait() {
  if (!drafting_ || !std::exchange(drafting_->is_running, false)) return backend_->wait();
  const std::span<const SampleResult> results = drafting_->backend->wait();
  drafting_->results.assign(results.begin(), results.end());
  for (SampleResult& result : drafting_->results)
    result.token = drafting_->target_tokens.at(result.token);
  return drafting_->results;
}

void Rank::release(MemoryTag tag, bool keeps_contents) {
  backend_->release(tag, keeps_contents);
  if (drafting_) drafting_->backend->release(tag, tag == MemoryTag::kWeights);
}

void Rank::restore(const MemoryTags& tags) {
  backend_->restore(tags);
  if (drafting_) drafting_->backend->restore(tags);
}

}  // namespace warploom
