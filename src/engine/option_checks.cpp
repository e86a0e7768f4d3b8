#include "engine/option_checks.h"

#include <algorithm>
#include <string_view>

#include "base/error.h"
#include "comm/mesh.h"

namespace warploom {
namespace {

template <typename T>
void check_count(std::string_view flag, std::optional<T> value, T most) {
  if (!value || (*value >= 1 && *value <= most)) return;
  throw InputError("{} is {}; it must be from 1 to {}", flag, *value, most);
}

}  // namespace

void check_parallel_options(const EngineOptions& options) {
  const auto [tensor, pipeline, data, experts] = options.parallelism;
  check_count<int>("--tensor-parallel-size", tensor, kMaxRanks);
  check_count<int>("--pipeline-parallel-size", pipeline, kMaxRanks);
  check_count<int>("--data-parallel-size", data, kMaxRanks);
  const int ranks = options.parallelism.ranks();
  check_count<int>("the product of the parallel sizes", ranks, kMaxRanks);
  if (options.overlap_min_tokens < 0) {
    throw InputError("--overlap-min-tokens is {}; give 0 or more", options.overlap_min_tokens);
  }
  const int processes = options.launch.processes;
  if (ranks % processes != 0) {
    throw InputError(
        "mpirun started {} processes for {} ranks; give it a divisor of the product of the "
        "parallel sizes",
        processes, ranks);
  }
  const std::vector<int>& devices = options.devices;
  if (devices.empty()) return;
  if (options.device == Device::kCpu) {
    throw InputError("--devices names GPUs, but --device is cpu; leave one of them out");
  }
  if (std::ssize(devices) != ranks / processes || std::ranges::min(devices) < 0) {
    throw InputError("--devices is {}; give a GPU's number for each of the process's {} ranks",
                     fmt::join(devices, ","), ranks / processes);
  }
}

void check_model_options(const EngineOptions& options, const ModelInfo& model) {
  check_count("--max-model-len", options.max_model_len, model.max_positions);
  check_count("--max-num-seqs", options.max_num_seqs, kMaxSlots);
  check_count("--max-num-batched-tokens", options.max_num_batched_tokens, kMaxRows);
  check_count("--kv-cache-tokens", options.kv_cache_tokens, kMaxCacheTokens);
  check_count("--threads", options.threads, kMaxThreads);
  check_count("--max-loras", options.max_loras, kMaxSlots);
  check_count("--max-lora-rank", options.max_lora_rank, kMaxAdapterRank);
  check_count("--num-speculative-tokens", options.num_speculative_tokens, kMaxDrafts);
  const double fraction = options.gpu_memory_utilization;
  if (!(fraction > 0 && fraction <= 1)) {
    throw InputError("--gpu-memory-utilization is {}; it must be above 0 and at most 1", fraction);
  }
  if (options.float8_cache && model.cache.latent) {
    throw InputError(
        "--kv-cache-dtype is fp8, but {} has latent attention, whose cache is held only in "
        "--dtype; leave the flag out",
        model.family);
  }
}

std::optional<std::string> upkeep_unavailable(const EngineOptions& options) {
  if (options.launch.processes > 1) return "that does not work under mpirun; use one process";
  // Its peers would go on with other weights.
  if (options.handover != Handover::kNone) return "that does not work with --role";
  return std::nullopt;
}

void check_upkeep_options(const EngineOptions& options) {
  if (const auto reason = upkeep_unavailable(options)) {
    if (options.can_sleep()) throw InputError("the engine was asked to sleep, but {}", *reason);
    if (options.wants_adapters()) throw InputError("LoRA was asked for, but {}", *reason);
  }
  if (const double seconds = options.idle_sleep.value_or(1); !(seconds > 0 && seconds <= 1e6)) {
    throw InputError("--idle-sleep is {}; set it above 0 and up to 1000000 seconds", seconds);
  }
  if (options.host_cache_gb && options.handover != Handover::kNone) {
    throw InputError("--host-cache-gb does not work with --role");
  }
  if (options.host_cache_gb && !options.enable_prefix_caching) {
    throw InputError("--host-cache-gb keeps prefixes, so drop it or --no-enable-prefix-caching");
  }
}

}  // namespace warploom
