// The model that drafts for another, as the options ask for it.
#pragma once

#include <optional>

#include "engine/engine.h"
#include "scheduler/follower.h"

namespace warploom {

Drafter drafter_of(const EngineOptions& options);

// Both throw InputError.
void check_speculation(const EngineOptions& options);
// The rank's shard of it, unless drafts need no model.
std::optional<Model> open_drafter(const EngineOptions& options, const Model& target,
                                  const Peers& peers);

// For a back end beside the target's.
BackendOptions plan_drafter(const ModelInfo& drafter, BackendOptions target);

}  // namespace warploom
