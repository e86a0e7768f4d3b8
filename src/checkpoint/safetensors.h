#pragma once

#include <array>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "base/dtype.h"
#include "base/os.h"

namespace warploom {

// A tensor as it lies in a file, or in a caller's memory: row-major, and not necessarily aligned.
struct StoredTensor {
  std::filesystem::path path;
  std::shared_ptr<const MappedFile> file;  // Keeps `bytes` valid. Null for a caller's.
  std::span<const std::byte> bytes;
  std::vector<uint64_t> shape;
  std::string dtype_name;      // The format's: "BF16", "I32".
  std::optional<DType> dtype;  // If it is one of ours; then `bytes` is exactly as long as `shape`.
  // If it lies on a GPU, `bytes` are blank until `fetch` has been called. Any thread may call it.
  const std::byte* on_gpu = nullptr;
  std::function<void()> fetch = [] {};

  void release(std::span<const std::byte> range) const {  // As in MappedFile.
    if (file) file->release(range);
  }
};

using StoredTensors = std::map<std::string, StoredTensor>;

// The modules of a multimodal model that text never passes, with or without "model." before them.
inline constexpr std::array kTowers = {
    "audio_tower.",     "embed_audio.",  "embed_vision.", "multi_modal_projector.",
    "vision_embedder.", "vision_model.", "vision_tower.", "visual."};

inline constexpr const char* kBorrowedOrigin = "the update";  // In place of a path, in errors.

// Of a caller's memory, which must outlive it. Throws InputError for a dtype that no weight has.
StoredTensor borrow_tensor(const std::string& name, const std::string& dtype_name,
                           std::vector<uint64_t> shape, const std::byte* data);

// Both read headers only, and throw InputError for anything missing, cut or inconsistent.
StoredTensors open_safetensors_file(const std::filesystem::path& path);
// model.safetensors, or else the needed_shards of model.safetensors.index.json.
StoredTensors open_safetensors_folder(const std::filesystem::path& folder);

// Throws UnavailableError if a file has changed since it was opened, so that what was read of it
// may be wrong.
void check_unchanged(const StoredTensors& tensors);

// The plain file names in an index, less those that hold only a vision or audio tower. Throws
// InputError for a damaged index.
std::set<std::string> needed_shards(const std::filesystem::path& index_path);

}  // namespace warploom
