// EAGLE-3 draft heads, as their authors' code, SpecForge and `speculators` save them.
#pragma once

#include <filesystem>
#include <vector>

#include "checkpoint/checkpoint.h"
#include "checkpoint/hf_config.h"
#include "layers/model_spec.h"

namespace warploom {

struct Eagle3 {
  ModelSpec spec;  // Its vocabulary is the part of the target's that it can draft.
  Checkpoint checkpoint;
  std::vector<TokenId> target_tokens;  // One for each of its own.
};

// Throws InputError, by name, for whatever does not fit the target or would be computed wrongly.
Eagle3 open_eagle3(const HfConfig& config, const std::filesystem::path& folder, bool random_weights,
                   const ModelShape& target);

}  // namespace warploom
