// What an engine would come to, found by starting its ranks on back ends that only count.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "backend/memory_use.h"
#include "engine/engine.h"

namespace warploom {

// In bytes, with the drafter's.
struct RankMemory : MemoryUse {
  size_t cache = 0;
  size_t states = 0;
};

// A refusal leaves out what comes after it.
struct Inspection {
  std::optional<ModelInfo> model;
  std::optional<EngineInfo> engine;
  std::string precision;  // As in the engine's log.
  std::vector<RankMemory> ranks;
  std::optional<std::string> refusal;  // The InputError that Engine's constructor would throw.
};

struct PlannedGpu {
  std::string name;
  size_t bytes = 0;
};

// With a `gpu`, every rank has an idle one like it, whatever this machine has.
Inspection inspect(EngineOptions options, const std::optional<PlannedGpu>& gpu);

}  // namespace warploom
