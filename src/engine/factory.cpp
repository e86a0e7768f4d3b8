// The one place that names the back ends.
#include "engine/factory.h"

#include <algorithm>
#include <chrono>
#include <optional>
#include <string>
#include <utility>

#include "base/error.h"
#include "base/log.h"
#include "cpu/cpu_backend.h"
#include "cuda/cuda_backend.h"
#include "engine/memory_plan.h"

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

OpenDevice open_device(const EngineOptions& options, const ModelInfo& model) {
  if (auto gpu = open_gpu(options, model)) return std::move(*gpu);
  const BackendOptions planned = plan_backend(options, model, Device::kCpu);
  return {Device::kCpu, planned, make_cpu_backend(planned)};
}

Quantization quantization_of(const EngineOptions& options, const ModelInfo& model) {
  if (options.quantization != Quantization::kNone) return options.quantization;
  if (model.float8_parameters > 0) return Quantization::kFloat8;
  return model.mxfp4_parameters > 0 ? Quantization::kMxFloat4 : Quantization::kNone;
}

std::vector<TokenId> end_tokens_of(const EngineOptions& options, const ModelInfo& model) {
  std::vector<TokenId> named = model.end_tokens;
  if (options.correct_end_tokens) options.correct_end_tokens(named);
  std::vector<TokenId> usable;
  for (const TokenId token : named) {
    if (token >= 0 && token < model.vocabulary && std::ranges::count(usable, token) == 0) {
      usable.push_back(token);
    }
  }
  return usable;
}

// "bfloat16", "bfloat16, fp8 weights, fp8 cache", "bfloat16, mxfp4 experts"
std::string precision_text(const EngineInfo& info) {
  std::string text(name_of(info.dtype));
  if (info.quantization == Quantization::kFloat8 || info.quantization == Quantization::kInt8)
    text += fmt::format(", {} weights", name_of(info.quantization));
  if (info.model.mxfp4_parameters > 0) text += ", mxfp4 experts";
  if (info.cache_dtype == DType::kFloat8) text += ", fp8 cache";
  return text;
}

void log_loaded(const EngineOptions& options, const EngineInfo& info, double seconds) {
  if (!options.max_model_len && info.max_model_len < info.model.max_positions) {
    log(LogLevel::kWarning,
        "the context is {} tokens, not the model's {}: the KV cache holds no more",
        info.max_model_len, info.model.max_positions);
  }
  log(LogLevel::kInfo,
      "loaded {} ({:.0f}M parameters, {}) on {} in {:.1f} s: context {} tokens, KV cache {} "
      "tokens, {} sequences and {} tokens a step",
      info.model.family, static_cast<double>(info.model.parameters) / 1e6, precision_text(info),
      info.device, seconds, info.max_model_len, info.kv_cache_tokens, info.max_num_seqs,
      info.max_num_batched_tokens);
}

}  // namespace

LoadedModel load_model(const EngineOptions& options) {
  const auto start = std::chrono::steady_clock::now();
  const Model model(options.folder, options.random_weights);
  auto [device, planned, backend] = open_device(options, model.info());

  check_weights_fit(model.info(), planned.dtype, options.quantization, device,
                    backend->free_bytes());
  std::unique_ptr<Decoder> decoder = model.load(*backend, options.quantization);
  const CachePlan cache = plan_cache(options, planned, device, backend->free_bytes());
  backend->start(cache.pages, [&decoder = *decoder] { decoder.forward(); });

  SchedulerOptions scheduling{.limits = planned.limits,
                              .pages = cache.pages,
                              .idle_budget = cache.idle_budget,
                              .prefix_caching = options.enable_prefix_caching,
                              .prompt_context_tokens = backend->prompt_context_tokens(),
                              .row_tile = backend->row_tile(),
                              .end_tokens = end_tokens_of(options, model.info()),
                              .vocabulary = model.info().vocabulary};
  scheduling.limits.sequence_tokens = cache.context_tokens;
  EngineInfo info{.model = model.info(),
                  .device = backend->description(),
                  .dtype = planned.dtype,
                  .quantization = quantization_of(options, model.info()),
                  .cache_dtype = planned.cache_dtype(),
                  .max_model_len = cache.context_tokens,
                  .max_num_seqs = planned.limits.slots,
                  .max_num_batched_tokens = planned.limits.rows,
                  .kv_cache_tokens = int64_t{cache.pages} * kPageTokens,
                  .end_tokens = scheduling.end_tokens};
  log_loaded(options, info,
             std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  return {std::move(backend), std::move(decoder), std::move(info), std::move(scheduling)};
}

}  // namespace warploom
