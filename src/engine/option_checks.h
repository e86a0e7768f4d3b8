// Options that cannot work, whatever the memory. Each check throws an InputError that names the
// flag.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "engine/engine.h"

namespace warploom {

// Far beyond any use, and low enough that sizes and indices cannot overflow.
inline constexpr int kMaxSlots = 1 << 14;
inline constexpr int kMaxRows = 1 << 18;
inline constexpr int kMaxDrafts = 15;  // Which both devices' `draft_rows` have room for.
inline constexpr int kMaxAdapterRank = 512;
inline constexpr int kMaxThreads = 1 << 10;
inline constexpr int64_t kMaxCacheTokens = int64_t{1} << 30;

// What needs no model. Nothing else may use the number of ranks before it.
void check_parallel_options(const EngineOptions& options);

void check_model_options(const EngineOptions& options, const ModelInfo& model);

// Why an engine cannot sleep, or change its weights or adapters; nothing if it can.
std::optional<std::string> upkeep_unavailable(const EngineOptions& options);
void check_upkeep_options(const EngineOptions& options);

}  // namespace warploom
