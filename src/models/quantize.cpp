#include "models/quantize.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>
#include <system_error>
#include <utility>

#include "base/error.h"
#include "base/excerpt.h"
#include "base/random_id.h"
#include "checkpoint/json_file.h"
#include "checkpoint/model_file.h"
#include "models/compression_plan.h"
#include "models/model.h"

namespace warploom {
namespace {

namespace fs = std::filesystem;

// Beside the output, so that one rename puts it in place. It is removed unless that happens.
class PartialFolder {
 public:
  explicit PartialFolder(const fs::path& output)
      : output_(fs::absolute(output.has_filename() ? output : output.parent_path())),
        path_(output_.string() + random_id(".partial-")) {
    std::error_code error;
    fs::create_directories(path_, error);
    if (!error) return;
    throw InputError("cannot create {}: {}; choose another --output", output.string(),
                     error.message());
  }
  ~PartialFolder() {
    std::error_code ignored;
    fs::remove_all(path_, ignored);
  }
  PartialFolder(const PartialFolder&) = delete;
  PartialFolder& operator=(const PartialFolder&) = delete;

  const fs::path& path() const { return path_; }

  void finish() const {
    check_quantize_output(output_);
    fs::rename(path_, output_);
  }

 private:
  fs::path output_;
  fs::path path_;
};

// Also from the shards that hold only towers, which the engine never opens.
StoredTensors all_tensors_in(const fs::path& folder) {
  StoredTensors tensors = open_safetensors_folder(folder);
  if (is_listed(folder / "model.safetensors")) return tensors;
  const nlohmann::json index = read_sorted_json_file(folder / "model.safetensors.index.json");
  for (const auto& [name, file] : index.at("weight_map").items()) {
    if (tensors.contains(name)) continue;
    const fs::path path = folder / fs::path(file.get<std::string>()).filename();
    if (is_listed(path)) tensors.merge(open_safetensors_file(path));
    if (tensors.contains(name)) continue;
    throw InputError("{} should hold {}; download the whole repository, and give its folder",
                     path.string(), excerpt(name));
  }
  return tensors;
}

PlannedTensors copy_of(const std::string& name, const StoredTensor& stored) {
  return {{{name, stored.dtype_name, stored.shape, stored.bytes.size()}},
          [stored](const ByteSink& sink) {
            constexpr size_t kPieceBytes = size_t{16} << 20;
            for (auto rest = stored.bytes; !rest.empty();) {
              const auto piece = rest.first(std::min(rest.size(), kPieceBytes));
              sink(piece);
              stored.release(piece);
              rest = rest.subspan(piece.size());
            }
          }};
}

// Tokenizers, templates, generation and processor settings, and licences.
void copy_side_files(const fs::path& from, const fs::path& to) {
  const std::set<fs::path> kinds = {".json", ".jinja", ".txt", ".model", ".tiktoken"};
  for (const fs::directory_entry& entry : fs::directory_iterator(from)) {
    const std::string name = entry.path().filename().string();
    if (name == "additional_chat_templates" && entry.is_directory()) {
      fs::create_directory(to / name);
      copy_side_files(entry.path(), to / name);
    }
    const bool wanted = kinds.contains(entry.path().extension()) || name.starts_with("LICENSE");
    if (!wanted || !entry.is_regular_file() || name == "config.json" ||
        name.ends_with(".index.json")) {
      continue;
    }
    fs::copy_file(entry.path(), to / name);
  }
}

}  // namespace

void check_quantize_output(const fs::path& output) {
  if (output.empty()) throw InputError("--output is empty; name a new folder");
  if (!is_listed(output)) return;
  throw InputError("{} exists already; remove it or choose another --output", output.string());
}

void quantize_model(const fs::path& folder, const fs::path& output,
                    const QuantizeOptions& options) {
  check_quantize_output(output);
  const Model model(folder, /*random_weights=*/false);
  const ModelInfo& info = model.info();
  const IntegerSizes& integers = info.integers;
  if (info.float8_parameters + info.mxfp4_parameters + integers.int8_parameters +
          integers.int4.parameters + integers.head.bytes >
      0) {
    throw InputError("{} is quantized already; start from the model's unquantized version",
                     folder.string());
  }
  const ModelSchema schema = model.schema();
  const NamingRules& naming = schema.spec().naming;
  const CompressionPlan plan = plan_compression(schema.spec(), options.quantization);

  ThreadPool threads(options.threads);
  std::vector<PlannedTensors> entries;
  size_t done = 0;
  size_t total = 0;
  const StoredTensors tensors = all_tensors_in(folder);
  for (const auto& [name, stored] : tensors) {
    const std::string own = naming.own_name(name).value_or("");
    auto found = plan.find(own);
    if (found == plan.end()) found = plan.find(naming.optional_prefix + own);
    PlannedTensors entry =
        found == plan.end()
            ? copy_of(name, stored)
            : compressed_matrix(name, model.checkpoint().matrix(found->second.tensor),
                                found->second.scheme, info.stored_dtype, threads);
    total += entry.bytes();
    entry.write = [&, write = std::move(entry.write)](const ByteSink& sink) {
      write([&](std::span<const std::byte> bytes) {
        sink(bytes);
        options.progress(done += bytes.size(), total);
      });
    };
    entries.push_back(std::move(entry));
  }

  const PartialFolder partial(output);
  copy_side_files(folder, partial.path());
  write_safetensors_folder(partial.path(), entries, options.shard_bytes);
  model.checkpoint().check_unchanged();
  check_unchanged(tensors);
  nlohmann::ordered_json config = read_json_file(folder / "config.json");
  config["quantization_config"] = quantization_config_of(plan);
  write_text_file(partial.path() / "config.json", config.dump(2) + "\n");
  partial.finish();
}

}  // namespace warploom
