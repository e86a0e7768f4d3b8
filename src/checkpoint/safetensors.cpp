#include "checkpoint/safetensors.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <utility>

#include "base/error.h"
#include "base/excerpt.h"
#include "checkpoint/json_file.h"
#include "checkpoint/model_file.h"

namespace warploom {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::json;

constexpr size_t kLengthBytes = 8;  // The file opens with its header's length, little-endian.
constexpr size_t kMaxDimensions = 8;
constexpr size_t kMaxTensorBytes = size_t{1} << 40;
constexpr const char* kSingleFile = "model.safetensors";
constexpr const char* kIndexFile = "model.safetensors.index.json";

[[noreturn]] void damaged(const fs::path& path, std::string_view problem) {
  throw InputError("{} {}; download or copy it again", path.string(), problem);
}

std::optional<DType> dtype_named(std::string_view name) {
  if (name == "BF16") return DType::kBFloat16;
  if (name == "F16") return DType::kFloat16;
  if (name == "F32") return DType::kFloat32;
  if (name == "F8_E4M3") return DType::kFloat8;
  return std::nullopt;
}

std::optional<std::vector<uint64_t>> read_sizes(const Json& entry, const char* key) {
  const auto list = entry.find(key);
  if (list == entry.end() || !list->is_array() || list->size() > kMaxDimensions ||
      !std::ranges::all_of(*list, &Json::is_number_unsigned)) {
    return std::nullopt;
  }
  return list->get<std::vector<uint64_t>>();
}

// Divides rather than multiplies, so that no shape can overflow.
bool fills(const std::vector<uint64_t>& shape, DType dtype, uint64_t bytes) {
  if (std::ranges::count(shape, 0) > 0) return bytes == 0;
  for (const uint64_t size : shape) {
    if (bytes % size != 0) return false;
    bytes /= size;
  }
  return bytes == size_of(dtype);
}

// `tensor` comes with its file, and with all of that file's data as its bytes.
StoredTensor read_entry(const std::string& name, const Json& entry, StoredTensor tensor) {
  const auto shape = read_sizes(entry, "shape");
  const auto offsets = read_sizes(entry, "data_offsets");
  const auto dtype = entry.find("dtype");
  if (!shape || !offsets || offsets->size() != 2 || offsets->front() > offsets->back() ||
      dtype == entry.end() || !dtype->is_string()) {
    damaged(tensor.path,
            fmt::format("has a malformed entry for {}: {}", excerpt(name), excerpt(entry.dump())));
  }
  if (offsets->back() > tensor.bytes.size()) {
    damaged(tensor.path, fmt::format("is cut short: its data has {} bytes, but {} ends at byte {}",
                                     tensor.bytes.size(), excerpt(name), offsets->back()));
  }
  tensor.bytes = tensor.bytes.subspan(offsets->front(), offsets->back() - offsets->front());
  tensor.shape = *shape;
  tensor.dtype_name = dtype->get<std::string>();
  tensor.dtype = dtype_named(tensor.dtype_name);
  if (tensor.dtype && !fills(tensor.shape, *tensor.dtype, tensor.bytes.size())) {
    damaged(tensor.path,
            fmt::format("gives {} bytes to {}, which does not fit {} [{}]", tensor.bytes.size(),
                        excerpt(name), tensor.dtype_name, fmt::join(tensor.shape, ", ")));
  }
  return tensor;
}

// The format demands that tensors cover the data exactly. That also bounds what a file can make us
// allocate by its size.
void check_coverage(const fs::path& path, const StoredTensors& tensors,
                    std::span<const std::byte> data) {
  std::vector<std::pair<const std::byte*, size_t>> ranges;
  for (const auto& [name, tensor] : tensors) {
    ranges.emplace_back(tensor.bytes.data(), tensor.bytes.size());
  }
  ranges.emplace_back(data.data() + data.size(), 0);
  std::ranges::sort(ranges);
  const std::byte* next = data.data();
  for (const auto& [first, size] : ranges) {
    if (first != next) {
      damaged(path, first < next ? "has overlapping tensors" : "has bytes that no tensor claims");
    }
    next += size;
  }
}

bool is_in_tower(std::string_view name) {
  constexpr std::string_view kWrapper = "model.";
  if (name.starts_with(kWrapper)) name.remove_prefix(kWrapper.size());
  return std::ranges::any_of(kTowers, [&](const char* tower) { return name.starts_with(tower); });
}

Json read_weight_map(const fs::path& index_path) {
  Json weight_map = std::move(read_sorted_json_file(index_path)["weight_map"]);
  if (!weight_map.is_object() || !std::ranges::all_of(weight_map, &Json::is_string)) {
    damaged(index_path, "has no weight_map from tensor names to file names");
  }
  return weight_map;
}

std::set<std::string> shards_in(const Json& weight_map, const fs::path& index_path) {
  std::set<std::string> files;
  for (const auto& [name, file] : weight_map.items()) {
    if (!is_in_tower(name)) files.insert(file.get<std::string>());
  }
  for (const std::string& file : files) {
    if (file.find_first_not_of('.') == std::string::npos ||
        std::ranges::any_of(file, [](unsigned char c) { return c < ' ' || c == '/'; })) {
      damaged(index_path,
              fmt::format("names the shard '{}', which is not a plain file name", excerpt(file)));
    }
  }
  return files;
}

StoredTensors open_shards(const fs::path& folder) {
  const Json weight_map = read_weight_map(folder / kIndexFile);
  std::map<std::string, StoredTensors> shards;
  for (const std::string& file : shards_in(weight_map, folder / kIndexFile)) {
    shards.emplace(file, open_safetensors_file(folder / file));
  }
  StoredTensors tensors;
  for (const auto& [name, value] : weight_map.items()) {
    const std::string file = value;
    if (!shards.contains(file)) continue;
    if (!tensors.insert(shards.at(file).extract(name)).inserted) {
      damaged(folder / file,
              fmt::format("lacks {}, which {} places there", excerpt(name), kIndexFile));
    }
  }
  // Tensors that the index omits must be accounted for too. A stale copy of one that it places
  // elsewhere is dropped here.
  for (auto& [file, rest] : shards) tensors.merge(rest);
  return tensors;
}

[[noreturn]] void refuse_missing_weights(const fs::path& folder) {
  const auto refuse = [&](const std::string& remedy) {
    return InputError("{} has neither {} nor {}; {}", folder.string(), kSingleFile, kIndexFile,
                      remedy);
  };
  std::set<std::string> others;
  std::error_code unreadable;
  for (const auto& entry : fs::directory_iterator(folder, unreadable)) {
    if (entry.path().extension() == ".safetensors") others.insert(entry.path().filename().string());
  }
  for (const std::string& file : others) {
    if (file.find("-of-") == std::string::npos) continue;
    throw refuse("download the index that belongs with " + file);
  }
  if (!others.empty()) {
    throw refuse(*others.begin() +
                 " is not read, so rename it if it has transformers' tensor names, and else "
                 "download the model in that form");
  }
  refuse_other_formats_in(folder);
  throw refuse("download the weights, or pass --random-weights to measure speed without them");
}

}  // namespace

StoredTensor borrow_tensor(const std::string& name, const std::string& dtype_name,
                           std::vector<uint64_t> shape, const std::byte* data) {
  const std::optional<DType> dtype = dtype_named(dtype_name);
  if (!dtype && dtype_name != "U8") {
    throw InputError("{} has the dtype {}; give it as BF16, F16, F32, F8_E4M3 or U8", excerpt(name),
                     excerpt(dtype_name));
  }
  size_t bytes = dtype ? size_of(*dtype) : 1;
  for (const uint64_t size : shape) {
    if (size > 0 && bytes > kMaxTensorBytes / size) {
      throw InputError("{} is larger than any weight: [{}]", excerpt(name), fmt::join(shape, ", "));
    }
    bytes *= size;
  }
  if (data == nullptr && bytes > 0) throw InputError("{} has no data", excerpt(name));
  return {.path = kBorrowedOrigin,
          .bytes = {data, bytes},
          .shape = std::move(shape),
          .dtype_name = dtype_name,
          .dtype = dtype};
}

StoredTensors open_safetensors_file(const fs::path& path) {
  const std::shared_ptr<const MappedFile> file = map_model_file(path);
  const std::span<const std::byte> bytes = file->bytes();
  if (bytes.size() <= kLengthBytes) damaged(path, "is cut short before its header");
  if (bytes[kLengthBytes] != std::byte{'{'}) {
    refuse_other_format_by_content(path, *file);
    damaged(path, "is not a safetensors file");
  }
  uint64_t header_bytes = 0;
  for (size_t i = 0; i < kLengthBytes; ++i) {
    header_bytes |= std::to_integer<uint64_t>(bytes[i]) << (8 * i);
  }
  if (header_bytes > bytes.size() - kLengthBytes) {
    damaged(path, fmt::format("is cut short: it has {} bytes, but its header alone needs {}",
                              bytes.size(), header_bytes));
  }
  const Json header =
      parse_sorted_json({reinterpret_cast<const char*>(&bytes[kLengthBytes]), header_bytes},
                        "the header of " + path.string());

  const StoredTensor data{
      .path = path, .file = file, .bytes = bytes.subspan(kLengthBytes + header_bytes)};
  StoredTensors tensors;
  for (const auto& [name, entry] : header.items()) {
    if (name != "__metadata__") tensors.emplace(name, read_entry(name, entry, data));
  }
  check_coverage(path, tensors, data.bytes);
  return tensors;
}

StoredTensors open_safetensors_folder(const fs::path& folder) {
  if (is_listed(folder / kSingleFile)) return open_safetensors_file(folder / kSingleFile);
  if (is_listed(folder / kIndexFile)) return open_shards(folder);
  refuse_missing_weights(folder);
}

void check_unchanged(const StoredTensors& tensors) {
  std::set<const MappedFile*> checked{nullptr};
  for (const auto& [name, tensor] : tensors) {
    if (checked.insert(tensor.file.get()).second && tensor.file->has_changed()) {
      throw UnavailableError(
          "{} changed while it was read, or its disk failed; try again once it is whole",
          tensor.path.string());
    }
  }
}

std::set<std::string> needed_shards(const fs::path& index_path) {
  return shards_in(read_weight_map(index_path), index_path);
}

}  // namespace warploom
