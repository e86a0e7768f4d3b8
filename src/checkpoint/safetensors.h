#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/dtype.h"
#include "base/os.h"

namespace warploom {

// A tensor as it lies in a file: row-major, and not necessarily aligned.
struct StoredTensor {
  std::filesystem::path path;
  std::shared_ptr<const MappedFile> file;  // Keeps `bytes` valid.
  std::span<const std::byte> bytes;
  std::vector<uint64_t> shape;
  std::string dtype_name;      // The format's: "BF16", "I32".
  std::optional<DType> dtype;  // If it is one of ours; then `bytes` is exactly as long as `shape`.
};

using StoredTensors = std::map<std::string, StoredTensor>;

// Both read headers only, and throw InputError for anything missing, cut or inconsistent.
StoredTensors open_safetensors_file(const std::filesystem::path& path);
// model.safetensors, or else the shards that model.safetensors.index.json names.
StoredTensors open_safetensors_folder(const std::filesystem::path& folder);

}  // namespace warploom
