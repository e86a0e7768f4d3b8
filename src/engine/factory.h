#pragma once

#include <optional>

#include "cache/caches.h"
#include "engine/engine.h"
#include "engine/worker.h"
#include "scheduler/scheduler.h"

namespace warploom {

// A model on its devices, with its cache, ready for steps.
struct LoadedModel {
  Worker worker;  // It owns them.
  EngineInfo info;
  SchedulerOptions scheduling;
  std::optional<Caches> cache;  // With a handover or a host tier.
  EachRank each_rank;           // It shares the worker's ownership.
  ModelSchema schema;
};

LoadedModel load_model(const EngineOptions& options);

// Its parts that an inspection shares.
struct RankPlan;
Model open_model(const EngineOptions& options);  // After the checks that need none.
EngineInfo info_of(const EngineOptions& options, const ModelInfo& model, const RankPlan& plan,
                   std::string device);
// "bfloat16", "bfloat16, fp8 weights, fp8 cache", "bfloat16, mxfp4 experts"
std::string precision_text(const EngineInfo& info);

}  // namespace warploom
