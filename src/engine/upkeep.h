// What may be asked of an engine besides requests.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "backend/memory_tags.h"
#include "checkpoint/safetensors.h"

namespace warploom {

// What becomes of the requests that came before. Those that come later wait.
enum class Unfinished : uint8_t { kGoOn, kFinish, kCancel };

struct Sleep {
  int level = 1;  // 1 keeps the weights in host memory, and 2 drops them.
  MemoryTags tags{kMemoryTags.begin(), kMemoryTags.end()};
  bool cancels = true;  // Or else it waits for the requests that came before.
};

// A caller's tensor, dense and row-major, by its name in a checkpoint.
struct WeightTensor {
  std::string name;
  std::string dtype;  // As safetensors spells it: "BF16".
  std::vector<uint64_t> shape;
  const void* data = nullptr;
  std::optional<int> gpu;  // If `data` is on one.
};

struct WeightUpdate {
  // Without either, the folder that was loaded last is read again.
  std::variant<std::monostate, std::filesystem::path, std::vector<WeightTensor>> source;
  std::optional<std::string> version;  // By default, the number of updates so far.
  bool more_follow = false;            // Requests are refused until an update without this.
  bool cancels = false;                // As in Sleep.
};

struct NamedAdapter {
  std::string name;
  std::filesystem::path folder;
};

// It waits for the GPUs that hold any, and throws InputError for what it cannot take. The tensors'
// data must outlive the result.
StoredTensors borrow_tensors(const std::vector<WeightTensor>& tensors);

}  // namespace warploom
