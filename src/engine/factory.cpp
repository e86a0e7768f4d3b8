#include "engine/factory.h"

#include <algorithm>
#include <chrono>
#include <functional>
#include <memory>
#include <string>
#include <utility>

#include "base/log.h"
#include "engine/crew.h"
#include "engine/drafter.h"
#include "engine/option_checks.h"
#include "engine/page_mover.h"
#include "engine/rank.h"

namespace warploom {
namespace {

constexpr int kDefaultDrafts = 4;

Quantization quantization_of(const EngineOptions& options, const ModelInfo& model) {
  if (options.quantization != Quantization::kNone) return options.quantization;
  if (model.integers.int4.parameters > 0) return Quantization::kInt4;
  if (model.integers.int8_parameters > 0) return Quantization::kInt8;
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

struct Started {
  RankPlan plan;
  std::string device;
  Worker worker;
  std::vector<CachePorts> ports;  // By rank, if it `copies_pages`.
  EachRank each_rank;
};

bool copies_pages(const EngineOptions& options) {
  return options.handover != Handover::kNone || options.host_cache_gb;
}

// One rank runs on the engine's own thread.
Started start_alone(const EngineOptions& options, const Model& model) {
  const auto rank = std::make_shared<Rank>(options, model, Peers{}, 0);
  rank->start(rank->plan().cache);
  std::vector<CachePorts> ports;
  if (copies_pages(options)) ports.push_back(rank->open_caches());
  return {rank->plan(),
          rank->backend().description(),
          {.steps_in_flight = rank->plan().steps_in_flight,
           .submit = [rank](int, const Step& step) { rank->submit(step); },
           .sample_masked = [rank](int, auto masks) { rank->backend().sample_masked(masks); },
           .wait = [rank] { return StepResults{0, rank->wait()}; },
           .expert_load = [rank] { return rank->backend().expert_load(); }},
          std::move(ports),
          [rank](const auto& work) { work(*rank); }};
}

Started start_crew(const EngineOptions& options, std::shared_ptr<const Model> model) {
  const Parallelism& parallelism = options.parallelism;
  const auto crew = std::make_shared<Crew>(options, std::move(model));
  const DevicePlan all = crew->await_loading();
  crew->start(all.plan.cache);
  std::vector<CachePorts> ports;
  if (copies_pages(options)) ports = crew->open_caches();
  return {all.plan,
          all.device,
          {.steps_in_flight =
               parallelism.pipeline > 1 ? parallelism.pipeline : all.plan.steps_in_flight,
           .replicas = parallelism.data,
           .in_lockstep = parallelism.experts,
           .submit = std::bind_front(&Crew::submit, crew),
           .sample_masked = std::bind_front(&Crew::sample_masked, crew),
           .wait = std::bind_front(&Crew::wait, crew),
           .expert_load = std::bind_front(&Crew::expert_load, crew)},
          std::move(ports),
          std::bind_front(&Crew::each_rank, crew)};
}

Caches join_caches(std::vector<CachePorts> ranks, const Parallelism& parallelism,
                   const CacheSpec& spec, const std::string& contents) {
  const auto join = [&](size_t index, const std::vector<int>& heads) {
    CachePorts ports;
    for (CachePorts& own : ranks) ports.push_back(std::move(own.at(index)));
    return WholeCache(std::move(ports), parallelism, heads, contents);
  };
  std::vector<int> kv_heads;
  kv_heads.reserve(spec.layers.size());
  for (const KvShape layer : spec.layers) kv_heads.push_back(layer.kv_heads);
  Caches caches{join(0, kv_heads), std::nullopt};
  if (spec.recurrent_layers > 0) {
    caches.states = join(1, std::vector<int>(spec.recurrent_layers, spec.delta.key_heads));
  }
  return caches;
}

}  // namespace

std::string precision_text(const EngineInfo& info) {
  std::string text(name_of(info.dtype));
  if (info.quantization != Quantization::kInt4 && info.model.integers.int4.parameters > 0)
    text += ", int4 weights";
  if (info.quantization != Quantization::kNone && info.quantization != Quantization::kMxFloat4)
    text += fmt::format(", {} weights", name_of(info.quantization));
  if (info.model.mxfp4_parameters > 0) text += ", mxfp4 experts";
  if (info.cache_dtype == DType::kFloat8) text += ", fp8 cache";
  return text;
}

Model open_model(const EngineOptions& options) {
  check_parallel_options(options);
  check_upkeep_options(options);
  check_speculation(options);
  return {options.folder, options.random_weights, options.max_model_len};
}

EngineInfo info_of(const EngineOptions& options, const ModelInfo& model, const RankPlan& plan,
                   std::string device) {
  const int replicas = options.parallelism.data;
  return {.model = model,
          .device = std::move(device),
          .dtype = plan.dtype,
          .quantization = quantization_of(options, model),
          .cache_dtype = plan.cache_dtype,
          .max_model_len = plan.cache.context_tokens,
          .max_num_seqs = replicas * plan.cache.slots,
          .max_num_batched_tokens = plan.limits.rows,
          .kv_cache_tokens = int64_t{plan.cache.pages} * kPageTokens * replicas,
          .end_tokens = end_tokens_of(options, model),
          .adapters = plan.adapters};
}

LoadedModel load_model(const EngineOptions& options) {
  const auto start = std::chrono::steady_clock::now();
  const auto model = std::make_shared<const Model>(open_model(options));
  const Parallelism& parallelism = options.parallelism;
  model->check(parallelism);
  auto [plan, device, worker, ports, each_rank] =
      parallelism.ranks() == 1 ? start_alone(options, *model) : start_crew(options, model);

  EngineInfo info = info_of(options, model->info(), plan, std::move(device));
  SchedulerOptions scheduling{.limits = plan.limits,
                              .pages = plan.cache.pages,
                              .idle_budget = plan.cache.idle_budget,
                              .states = plan.cache.states,
                              .idle_states = plan.cache.idle_states,
                              .prefix_caching = options.enable_prefix_caching,
                              .prompt_context_tokens = plan.prompt_context_tokens,
                              .row_tile = plan.row_tile,
                              .stages = parallelism.pipeline,
                              .end_tokens = info.end_tokens,
                              .vocabulary = model->info().vocabulary,
                              .handover = options.handover,
                              .draft_rows = plan.draft_rows,
                              .adapter_slots = plan.adapters.slots};
  scheduling.limits.slots = plan.cache.slots;
  scheduling.limits.sequence_tokens = plan.cache.context_tokens;
  if (options.speculate != Speculation::kNone) {
    scheduling.drafter = drafter_of(options);
    scheduling.draft_tokens = options.num_speculative_tokens.value_or(kDefaultDrafts);
    // A replica that waits for its drafts would sit out every other step.
    if (worker.in_lockstep) worker.steps_in_flight = parallelism.pipeline;
  }
  log_loaded(options, info,
             std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  log(LogLevel::kInfo, "memory{} in bytes: weights {}, scratch {}, KV cache {}",
      parallelism.ranks() > 1 ? " of rank 0" : "", plan.memory.weights, plan.memory.scratch,
      plan.page_bytes * plan.cache.pages);
  if (plan.cache.states > 0) {
    log(LogLevel::kInfo, "{} recurrent states of {:.1f} MB, of which {} are always for prefixes",
        parallelism.data * plan.cache.states,
        static_cast<double>(info.model.cache.state_bytes()) / 1e6,
        parallelism.data * (plan.cache.states - plan.cache.slots));
  }
  std::optional<Caches> cache;
  if (!ports.empty()) {
    cache = join_caches(
        std::move(ports), parallelism, info.model.cache,
        fmt::format("{} {:016x}, {}", info.model.family, model->digest(), precision_text(info)));
  }
  if (cache && options.host_cache_gb) {
    const HostSizes host =
        PageMover::sizes_within(*options.host_cache_gb, *cache, parallelism.data);
    scheduling.host_pages = host.pages;
    scheduling.host_states = host.states;
  }
  return {std::move(worker), std::move(info),      std::move(scheduling),
          std::move(cache),  std::move(each_rank), model->schema()};
}

}  // namespace warploom
