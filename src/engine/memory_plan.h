// From options and free memory to sizes. What cannot work is an InputError that names the flag.
#pragma once

#include <cstddef>
#include <string>

#include "backend/backend.h"
#include "cache/page_pool.h"
#include "engine/engine.h"

namespace warploom {

// A GPU with less has smaller steps by default.
inline constexpr size_t kLargeCardBytes = 64'000'000'000;

std::string size_text(size_t bytes);  // "1.50 GiB"

// `device` is kCpu or kCuda throughout.

int draft_rows(Device device);  // As in SchedulerOptions.

// `model` is the rank's shard.
BackendOptions plan_backend(const EngineOptions& options, const ModelInfo& model, Device device,
                            size_t card_bytes = kLargeCardBytes);

// Before any weight is read.
void check_weights_fit(const ModelInfo& model, DType dtype, Quantization asked, Device device,
                       size_t free_bytes);

struct CachePlan {
  int pages = 0;
  int context_tokens = 0;            // At most limits.sequence_tokens, and what the pages hold.
  int idle_budget = kUnlimitedIdle;  // See IdPool.
  int slots = 0;                     // At most limits.slots, and what has states.
  int states = 0;                    // These two are as in SchedulerOptions.
  int idle_states = kUnlimitedIdle;
};

size_t page_bytes_of(const BackendOptions& backend, const CacheSpec& drafter);

// `free_bytes` is what the weights and activations have left.
CachePlan plan_cache(const EngineOptions& options, const BackendOptions& backend, Device device,
                     size_t free_bytes, const CacheSpec& drafter = {});

// What two ranks both have room for.
CachePlan common_plan(const CachePlan& one, const CachePlan& other);

}  // namespace warploom
