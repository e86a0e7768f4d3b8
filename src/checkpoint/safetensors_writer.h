#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace warploom {

struct PlannedTensor {
  std::string name;
  std::string dtype_name;
  std::vector<uint64_t> shape;
  size_t bytes = 0;
};

using ByteSink = std::function<void(std::span<const std::byte>)>;

// Tensors that are made together, and so go into one file.
struct PlannedTensors {
  std::vector<PlannedTensor> tensors;
  std::function<void(const ByteSink&)> write;  // The bytes of them all in order, in any pieces.

  size_t bytes() const;
};

// Both throw Error if a file cannot be written.

// model.safetensors, or shards and their index. Only a lone entry may exceed `shard_bytes`.
void write_safetensors_folder(const std::filesystem::path& folder,
                              std::span<const PlannedTensors> entries, size_t shard_bytes);
void write_text_file(const std::filesystem::path& path, std::string_view text);

}  // namespace warploom
