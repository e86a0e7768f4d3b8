#include "engine/memory_plan.h"

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "base/error.h"
#include "base/math.h"
#include "base/os.h"
#include "engine/drafter.h"
#include "engine/option_checks.h"
#include "scheduler/scheduler.h"

namespace warploom {
namespace {

struct StepDefaults {
  int slots;
  int rows;
  int outputs;
  int draft_rows;  // Up to about so many, reading the weights takes most of a step's time.
};

constexpr StepDefaults kGpuStep{.slots = 2048, .rows = 8192, .outputs = 256, .draft_rows = 128};
constexpr StepDefaults kCpuStep{.slots = 64, .rows = 512, .outputs = 64, .draft_rows = 16};

// A slot takes six bytes for each token of the vocabulary, which would crowd out a small card's
// cache.
StepDefaults step_for_card(size_t card_bytes) {
  StepDefaults step = kGpuStep;
  for (size_t size = kLargeCardBytes; card_bytes < size && step.slots > kCpuStep.slots; size /= 2) {
    step.slots /= 2;
    step.rows = std::max(step.rows / 2, kGpuStep.rows / 4);
  }
  step.outputs = std::min(step.outputs, step.slots);
  return step;
}

// What old prefixes may add to the resident memory, unless the user has sized the cache.
constexpr size_t kCpuIdleBytes = size_t{64} << 20;

// The like for snapshots, of which a chat and its system prompt need a few however large they are.
constexpr size_t kCpuIdleStateBytes = size_t{256} << 20;
constexpr int kFewestIdleStates = 4;
// Buffers are sized for the slots before it is known how many have room for a state.
constexpr int kGpuRecurrentSlots = 512;
constexpr int kSnapshotsForFewSlots = 32;

constexpr AdapterLimits kGpuAdapters{.slots = 8, .rank = 64};

std::string_view how_to_get_memory(Device device) {
  return device == Device::kCuda ? "raise --gpu-memory-utilization, lower --max-num-seqs, free the "
                                   "GPU of other programs"
                                 : "close other programs";
}

// A GPU sets memory aside for them, so it must be asked.
AdapterLimits adapter_limits(const EngineOptions& options, Device device) {
  const bool on_gpu = device == Device::kCuda;
  if (on_gpu && !options.wants_adapters()) return {};
  const AdapterLimits defaults = on_gpu ? kGpuAdapters : AdapterLimits{kMaxSlots, kMaxAdapterRank};
  return {options.max_loras.value_or(defaults.slots),
          options.max_lora_rank.value_or(defaults.rank)};
}

// Only a GPU holds the residual in the dtype.
DType default_dtype(const ModelInfo& model, Device device) {
  if (device != Device::kCuda) return model.stored_dtype;
  if (model.outgrows_float16) return DType::kBFloat16;
  return model.stored_dtype == DType::kFloat32 ? DType::kFloat16 : model.stored_dtype;
}

int tokens_of(int64_t pages) { return static_cast<int>(pages * kPageTokens); }

int requested_pages(int64_t tokens) { return pages_for(static_cast<int>(tokens)); }

// The default context shrinks to what the cache holds. One that the user gave must fit.
int context_within(int pages, size_t page_bytes, const EngineOptions& options, int longest,
                   std::string_view remedy) {
  if (options.max_model_len > tokens_of(pages)) {
    throw InputError(
        "--max-model-len is {}, which takes {} of KV cache, but the cache has {} ({} tokens); {} "
        "or lower --max-model-len",
        longest, size_text(pages_for(longest) * page_bytes), size_text(pages * page_bytes),
        tokens_of(pages), remedy);
  }
  return std::min(longest, tokens_of(pages));
}

// The GPU's share is ours already. The host's memory is shared, so take a quarter of what is free,
// or up to half for the longest sequence.
int default_pages(int slots, int sequence_tokens, Device device, int64_t free_pages) {
  const int64_t longest = pages_for(sequence_tokens);
  const int64_t share =
      device == Device::kCuda ? free_pages : std::clamp(longest, free_pages / 4, free_pages / 2);
  const int64_t for_prefixes = std::max(slots / 4, 1) * longest;
  return static_cast<int>(
      std::min({share, slots * longest + for_prefixes, kMaxCacheTokens / kPageTokens}));
}

// A GPU takes a recurrent model's prompts in whole pages, and one must fit beside all that decode.
void leave_room_for_a_page(const EngineOptions& options, StepLimits& limits) {
  if (const auto rows = options.max_num_batched_tokens) {
    const int fewest = options.max_num_seqs.value_or(1) + kRoomForAPage;
    if (*rows < fewest) {
      throw InputError(
          "--max-num-batched-tokens is {}, but with recurrent layers a GPU needs {} more than "
          "--max-num-seqs; raise it to {}",
          *rows, kRoomForAPage, fewest);
    }
    limits.slots = std::min(limits.slots, *rows - kRoomForAPage);
  }
  limits.rows = std::max(limits.rows, limits.slots + kRoomForAPage);
  limits.outputs = std::max(limits.outputs, limits.slots + kRoomForAPage);
}

// Sets the slots and states. The GPU gives them half of its share, or all that a given number of
// pages leaves, and the host a quarter of what is free. By default a quarter of that is snapshots.
CachePlan plan_states(const EngineOptions& options, const BackendOptions& backend, Device device,
                      size_t free_bytes, size_t page_bytes) {
  const size_t state_bytes = backend.cache.state_bytes();
  if (state_bytes == 0) return {.slots = backend.limits.slots};
  const auto states_in = [&](size_t bytes) {
    return static_cast<int>(std::min<size_t>(bytes / state_bytes, size_t{4} * kMaxSlots));
  };
  const bool snapshots = options.enable_prefix_caching || options.handover != Handover::kNone;
  const int spare = snapshots ? kFewestSnapshots : 0;
  if (free_bytes < (1 + spare) * state_bytes + page_bytes) {
    throw InputError(
        "the model does not fit: it leaves {} for the cache, where one sequence's states take {}; "
        "{} or choose a smaller model",
        size_text(free_bytes), size_text((1 + spare) * state_bytes), how_to_get_memory(device));
  }
  // Pages that were asked for come first. If even one sequence leaves too few, plan_cache says so.
  const size_t asked_bytes =
      page_bytes *
      requested_pages(options.kv_cache_tokens.value_or(options.max_model_len.value_or(1)));
  const int most = std::max(states_in(free_bytes - std::min(asked_bytes, free_bytes)), 1 + spare);
  if (options.max_num_seqs > most - spare) {
    throw InputError(
        "--max-num-seqs is {}, but each sequence has a state of {}, and the model leaves {} for "
        "those and the KV cache; lower it to {}",
        backend.limits.slots, size_text(state_bytes), size_text(free_bytes), most - spare);
  }
  const size_t gpu_share = options.kv_cache_tokens ? free_bytes : free_bytes / 2;
  const int share = std::min(most, states_in(device == Device::kCuda ? gpu_share : free_bytes / 4));
  const int by_default = std::max(snapshots ? share * 3 / 4 : share, options.least_num_seqs);
  const int slots =
      options.max_num_seqs.value_or(std::min({by_default, most - spare, backend.limits.slots}));
  const size_t idle_bytes = std::max(kCpuIdleStateBytes, options.kv_cache_tokens ? asked_bytes : 0);
  const int useful = snapshots ? std::max(2 * slots, kSnapshotsForFewSlots) : 0;
  return {.slots = slots,
          .states = std::clamp(share, slots + spare, slots + useful),
          .idle_states = device == Device::kCuda
                             ? kUnlimitedIdle
                             : std::max(states_in(idle_bytes), kFewestIdleStates)};
}

}  // namespace

std::string size_text(size_t bytes) {
  const double mebibytes = static_cast<double>(bytes) / (1 << 20);
  if (mebibytes < 1024) return fmt::format("{:.1f} MiB", mebibytes);
  return fmt::format("{:.2f} GiB", mebibytes / 1024);
}

int draft_rows(Device device) { return (device == Device::kCuda ? kGpuStep : kCpuStep).draft_rows; }

BackendOptions plan_backend(const EngineOptions& options, const ModelInfo& model, Device device,
                            size_t card_bytes) {
  StepDefaults defaults = device == Device::kCuda ? step_for_card(card_bytes) : kCpuStep;
  const bool recurs_on_gpu = device == Device::kCuda && model.cache.recurrent_layers > 0;
  if (recurs_on_gpu) defaults.slots = std::min(defaults.slots, kGpuRecurrentSlots);
  const int slots =
      options.max_num_seqs.value_or(std::clamp(options.least_num_seqs, defaults.slots, kMaxSlots));
  const DType dtype = options.dtype.value_or(default_dtype(model, device));
  const int host_ranks =
      options.parallelism.ranks() / options.launch.processes * options.launch.on_this_host;
  // Each rank has room for the routed rows of all replicas that share its experts.
  const bool shares = device == Device::kCuda && options.parallelism.experts;
  const int rows = std::max(defaults.rows / (shares ? options.parallelism.data : 1), slots);
  // Only plain layers work on a residual whose rows are split between ranks.
  const bool overlaps = drafter_of(options) == Drafter::kNgram && model.has_plain_layers();
  BackendOptions planned{
      .dtype = dtype,
      .float8_cache = options.float8_cache,
      .limits = {.slots = slots,
                 .rows = options.max_num_batched_tokens.value_or(rows),
                 .outputs = std::max(defaults.outputs, slots),
                 .sequence_tokens = options.max_model_len.value_or(model.max_positions)},
      .cache = model.cache,
      .query_heads = model.query_heads,
      .vocabulary = model.vocabulary,
      .experts = model.experts,
      .adapters = adapter_limits(options, device),
      .extra_operations = model.extra_operations,
      .threads = options.threads.value_or(std::max(usable_cores() / host_ranks, 1)),
      .memory_fraction =
          device == Device::kCuda ? options.gpu_memory_utilization : 1.0 / host_ranks,
      .overlap_rows = overlaps ? options.overlap_min_tokens : 0,
      .reports_layers = options.gives_early,
      .can_release = options.can_sleep()};
  if (device == Device::kCuda) planned.cache.head_multiple = kGpuHeadMultiple;
  if (recurs_on_gpu) leave_room_for_a_page(options, planned.limits);
  if (options.kv_cache_tokens) {
    int& longest = planned.limits.sequence_tokens;
    longest = context_within(requested_pages(*options.kv_cache_tokens),
                             planned.cache.page_bytes(planned.cache_dtype()), options, longest,
                             "raise --kv-cache-tokens");
  }
  return planned;
}

void check_weights_fit(const ModelInfo& model, DType dtype, Quantization asked, Device device,
                       size_t free_bytes) {
  // An estimate: it leaves out the scales of 8 bits, and stacks that have to be widened.
  const IntegerSizes& integers = model.integers;
  const size_t mx = model.mxfp4_parameters;
  Footprint int4 = integers.int4;
  size_t narrow = model.layer_parameters - mx - int4.parameters;
  if (asked == Quantization::kNone) narrow = model.float8_parameters + integers.int8_parameters;
  if (asked == Quantization::kInt4) {
    narrow = 0;
    int4.parameters += integers.converted.parameters;
    int4.bytes += integers.converted.bytes;
  }
  Footprint head = integers.head;
  if (head.bytes == 0) {
    const bool converts =
        conversion_for(asked, device == Device::kCuda).head != Quantization::kNone;
    head.bytes = head.parameters * (converts ? 1 : size_of(dtype));
  }
  const size_t wide = model.parameters - mx - narrow - int4.parameters - head.parameters;
  const size_t bytes =
      mx / 2 + mx / kMxBlock + narrow + int4.bytes + head.bytes + wide * size_of(dtype);
  if (bytes <= free_bytes) return;
  std::string_view shrink;
  if (dtype == DType::kFloat32) {
    shrink = "use --dtype bfloat16, ";
  } else if (mx == 0 && int4.parameters == 0) {
    shrink = device == Device::kCuda ? "use --quantization fp8 or int4, "
                                     : "use --quantization int8 or int4, ";
    if (narrow > 0) shrink = "use --quantization int4, ";
  }
  std::string_view precision = narrow > 0 ? "8 bits" : name_of(dtype);
  if (int4.parameters > 0) precision = name_of(Quantization::kInt4);
  if (mx > 0) precision = name_of(Quantization::kMxFloat4);
  throw InputError(
      "the model does not fit: its weights take {} in {}, and {} of {} memory is free; {}{} or "
      "choose a smaller model",
      size_text(bytes), precision, size_text(free_bytes), device == Device::kCuda ? "GPU" : "host",
      shrink, how_to_get_memory(device));
}

size_t page_bytes_of(const BackendOptions& backend, const CacheSpec& drafter) {
  return backend.cache.page_bytes(backend.cache_dtype()) +
         drafter.page_bytes(backend.cache_dtype());
}

CachePlan plan_cache(const EngineOptions& options, const BackendOptions& backend, Device device,
                     size_t free_bytes, const CacheSpec& drafter) {
  const size_t page_bytes = page_bytes_of(backend, drafter);
  CachePlan plan = plan_states(options, backend, device, free_bytes, page_bytes);
  free_bytes -= plan.states * backend.cache.state_bytes();
  const auto free_pages = static_cast<int64_t>(free_bytes / page_bytes);
  const int longest = backend.limits.sequence_tokens;

  if (options.kv_cache_tokens) {
    const int pages = plan.pages = requested_pages(*options.kv_cache_tokens);
    plan.context_tokens = longest;
    if (pages <= free_pages) return plan;
    throw InputError(
        "--kv-cache-tokens is {}, which takes {}, but the model leaves {} free; lower it to {}",
        *options.kv_cache_tokens, size_text(pages * page_bytes), size_text(free_bytes),
        tokens_of(free_pages));
  }

  const int pages = plan.pages = default_pages(plan.slots, longest, device, free_pages);
  if (pages == 0) {
    throw InputError(
        "the model does not fit: it leaves {} for the KV cache, where {} tokens take {}; {} or "
        "choose a smaller model",
        size_text(free_bytes), kPageTokens, size_text(page_bytes), how_to_get_memory(device));
  }
  const std::string_view remedy =
      device == Device::kCuda ? how_to_get_memory(device) : "set --kv-cache-tokens";
  plan.context_tokens = context_within(pages, page_bytes, options, longest, remedy);
  if (device != Device::kCuda) plan.idle_budget = static_cast<int>(kCpuIdleBytes / page_bytes);
  return plan;
}

CachePlan common_plan(const CachePlan& one, const CachePlan& other) {
  if ((one.states > 0) != (other.states > 0)) {
    throw InputError("--pipeline-parallel-size leaves a stage without recurrent layers; lower it");
  }
  const auto least = [&](int CachePlan::* size) { return std::min(one.*size, other.*size); };
  return {least(&CachePlan::pages),       least(&CachePlan::context_tokens),
          least(&CachePlan::idle_budget), least(&CachePlan::slots),
          least(&CachePlan::states),      least(&CachePlan::idle_states)};
}

}  // namespace warploom
