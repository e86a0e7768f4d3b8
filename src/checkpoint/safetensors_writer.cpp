#include "checkpoint/safetensors_writer.h"

#include <cerrno>
#include <fstream>
#include <nlohmann/json.hpp>
#include <system_error>

#include "base/error.h"
#include "base/math.h"

namespace warploom {
namespace {

namespace fs = std::filesystem;

void write_file(const fs::path& path, const std::function<void(const ByteSink&)>& write) {
  std::ofstream file(path, std::ios::binary);
  const auto check = [&] {
    if (file) return;
    throw Error("cannot write {}: {}; make room or choose another folder", path.string(),
                std::generic_category().message(errno));
  };
  check();
  write([&](std::span<const std::byte> bytes) {
    file.write(reinterpret_cast<const char*>(bytes.data()), std::ssize(bytes));
    check();
  });
  file.close();
  check();
}

void write_shard(const fs::path& path, std::span<const PlannedTensors> entries) {
  nlohmann::json header = {{"__metadata__", {{"format", "pt"}}}};
  size_t offset = 0;
  for (const PlannedTensors& entry : entries) {
    for (const auto& [name, dtype, shape, bytes] : entry.tensors) {
      header[name] = {
          {"dtype", dtype}, {"shape", shape}, {"data_offsets", {offset, offset + bytes}}};
      offset += bytes;
    }
  }
  std::string text = header.dump();
  text.resize(round_up(text.size(), sizeof(uint64_t)), ' ');
  write_file(path, [&](const ByteSink& sink) {
    const uint64_t length = text.size();
    sink(std::as_bytes(std::span(&length, 1)));
    sink(std::as_bytes(std::span(text)));
    for (const PlannedTensors& entry : entries) entry.write(sink);
  });
}

}  // namespace

size_t PlannedTensors::bytes() const {
  size_t total = 0;
  for (const PlannedTensor& tensor : tensors) total += tensor.bytes;
  return total;
}

void write_safetensors_folder(const fs::path& folder, std::span<const PlannedTensors> entries,
                              size_t shard_bytes) {
  std::vector<std::span<const PlannedTensors>> shards;
  size_t total = 0;
  for (size_t first = 0, end = 0; first < entries.size(); first = end) {
    size_t bytes = entries[end++].bytes();
    while (end < entries.size() && bytes + entries[end].bytes() <= shard_bytes) {
      bytes += entries[end++].bytes();
    }
    shards.push_back(entries.subspan(first, end - first));
    total += bytes;
  }
  if (shards.size() == 1) return write_shard(folder / "model.safetensors", entries);

  nlohmann::json files;  // Sorted, as look-up in an ordered one is linear.
  for (size_t i = 0; i < shards.size(); ++i) {
    const std::string file = fmt::format("model-{:05}-of-{:05}.safetensors", i + 1, shards.size());
    write_shard(folder / file, shards[i]);
    for (const PlannedTensors& entry : shards[i]) {
      for (const PlannedTensor& tensor : entry.tensors) files[tensor.name] = file;
    }
  }
  const nlohmann::json index = {{"metadata", {{"total_size", total}}}, {"weight_map", files}};
  write_text_file(folder / "model.safetensors.index.json", index.dump(2) + "\n");
}

void write_text_file(const fs::path& path, std::string_view text) {
  write_file(path, [&](const ByteSink& sink) { sink(std::as_bytes(std::span(text))); });
}

}  // namespace warploom
