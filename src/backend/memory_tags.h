// The parts of a back end's memory that can be given back for a while.
#pragma once

#include <array>
#include <cstdint>
#include <set>
#include <string_view>

namespace warploom {

// kKvCache also covers what steps only use in passing.
enum class MemoryTag : uint8_t { kWeights, kKvCache };

using MemoryTags = std::set<MemoryTag>;

inline constexpr std::array kMemoryTags{MemoryTag::kWeights, MemoryTag::kKvCache};

constexpr std::string_view name_of(MemoryTag tag) {
  return tag == MemoryTag::kWeights ? "weights" : "kv_cache";
}

}  // namespace warploom
