#include "text/hub.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <charconv>
#include <cstdlib>
#include <exception>
#include <fstream>
#include <nlohmann/json.hpp>
#include <optional>
#include <set>
#include <utility>

#include "base/error.h"
#include "base/log.h"
#include "checkpoint/json_file.h"
#include "text/bridge.h"

namespace warploom {
namespace {

namespace fs = std::filesystem;

constexpr const char* kConfig = "config.json";
constexpr const char* kWeights = "model.safetensors";
constexpr const char* kIndex = "model.safetensors.index.json";

constexpr uint32_t kDefaultSilenceSeconds = 30;

// A repository may lack any of these.
constexpr std::array kOptionalFiles{
    "generation_config.json", "special_tokens_map.json",
    "chat_template.jinja",    "additional_chat_templates/tool_use.jinja",
    "chat_template.json",     "tokenizer_config.json",
    "tokenizer.json"};

bool is_hub_id(std::string_view name) {
  const auto is_part = [](std::string_view part) {
    return !part.empty() && part.size() <= 96 && part.front() != '.' &&
           std::ranges::all_of(part, [](unsigned char c) {
             return std::isalnum(c) != 0 || c == '-' || c == '_' || c == '.';
           });
  };
  const size_t slash = name.find('/');
  return is_part(name.substr(0, slash)) &&
         (slash == std::string_view::npos || is_part(name.substr(slash + 1)));
}

bool hub_is_switched_off() {
  const char* setting = std::getenv("HF_HUB_OFFLINE");
  std::string value = setting != nullptr ? setting : "";
  for (char& c : value) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  return value == "1" || value == "on" || value == "yes" || value == "true";
}

uint32_t silence_seconds() {
  const char* setting = std::getenv("HF_HUB_DOWNLOAD_TIMEOUT");
  const std::string_view text = setting != nullptr ? setting : "";
  if (text.empty()) return kDefaultSilenceSeconds;
  uint32_t seconds = 0;
  const char* end = setting + text.size();
  if (std::from_chars(setting, end, seconds).ptr == end && seconds > 0) return seconds;
  throw InputError("HF_HUB_DOWNLOAD_TIMEOUT is '{}'; set it to a whole number of seconds above 0",
                   text);
}

// Names that are not plain file names are left for the checkpoint's reader to refuse.
std::set<std::string> shard_names(const fs::path& index) {
  std::set<std::string> names;
  for (const auto& file : read_sorted_json_file(index).value("weight_map", nlohmann::json())) {
    const fs::path name = file.is_string() ? file.get<std::string>() : "";
    if (name.has_extension() && !name.has_parent_path()) names.insert(name.string());
  }
  return names;
}

// One commit of a model in the cache: models--org--name/snapshots/COMMIT.
struct Snapshot {
  fs::path folder;

  bool has(const std::string& file) const { return fs::exists(folder / file); }

  // Hugging Face's clients leave an empty file here for one that the commit lacks.
  fs::path absence_mark(const std::string& file) const {
    return folder.parent_path().parent_path() / ".no_exist" / folder.filename() / file;
  }

  bool lacks(const std::string& file) const { return fs::exists(absence_mark(file)); }

  // Failing costs only a request at the next start.
  void mark_absent(const std::string& file) const {
    std::error_code ignored;
    fs::create_directories(absence_mark(file).parent_path(), ignored);
    const std::ofstream mark(absence_mark(file));
  }

  // Other programs fetch only the files that they want, so a missing one may yet exist.
  bool knows_optional_files() const {
    return std::ranges::all_of(kOptionalFiles,
                               [&](const char* file) { return has(file) || lacks(file); });
  }

  bool has_weights() const {
    if (has(kWeights)) return true;
    return has(kIndex) && std::ranges::all_of(shard_names(folder / kIndex),
                                              [&](const std::string& shard) { return has(shard); });
  }
};

// The cached commit of the main branch, if an engine could start from it.
std::optional<Snapshot> find_cached(const std::string& model, bool with_weights) {
  std::string name = "models--" + model;
  if (const size_t slash = name.find('/'); slash != std::string::npos) name.replace(slash, 1, "--");
  const fs::path repository = fs::path(bridge::call(bridge::wl_hub_cache).text) / name;
  std::string commit;
  if (!(std::ifstream(repository / "refs" / "main") >> commit)) return {};
  Snapshot snapshot{repository / "snapshots" / commit};
  if (!snapshot.has(kConfig) || (with_weights && !snapshot.has_weights())) return {};
  return snapshot;
}

// Carries one file's progress over the bridge, which no exception may cross.
struct FileProgress {
  const DownloadSink* sink = nullptr;
  DownloadProgress last;
  std::exception_ptr failure;

  static void report(void* context, uint64_t done_bytes, uint64_t total_bytes) noexcept {
    auto& self = *static_cast<FileProgress*>(context);
    if (!*self.sink || self.failure || done_bytes >= total_bytes) return;
    self.last.done_bytes = done_bytes;
    self.last.total_bytes = total_bytes;
    try {
      (*self.sink)(self.last);
    } catch (...) {
      self.failure = std::current_exception();
    }
  }

  void finish() {
    if (failure) std::rethrow_exception(failure);
    if (last.total_bytes == 0) return;
    last.done_bytes = last.total_bytes;
    (*sink)(last);
  }
};

class Download {
 public:
  Download(std::string model, const DownloadSink& progress)
      : model_(std::move(model)), progress_(&progress) {
    bridge::Hub* hub = nullptr;
    const bridge::Result result = bridge::call(bridge::wl_hub_new, &hub);
    if (!result.ok) {
      throw InputError("cannot reach the Hub: {}. Check HF_ENDPOINT and the system's certificates",
                       result.text);
    }
    hub_.reset(hub);
  }

  fs::path run(bool with_weights) {
    if (!fetch(kConfig)) {
      throw InputError("'{}' is neither a folder nor a Hub model with a {}. Check the spelling",
                       model_, kConfig);
    }
    // hf-hub leaves a mark only if the 404 names the commit, which a mirror's may not. Here the
    // commit is known to exist, so the 404 is about the file.
    for (const char* file : kOptionalFiles) {
      if (!fetch(file)) snapshot_->mark_absent(file);
    }
    if (with_weights && !fetch(kWeights)) fetch_shards();
    return snapshot_->folder;
  }

  // Stays at the cached commit, as a newer one could need all the weights again.
  void complete(const Snapshot& cached) {
    snapshot_ = cached;
    for (const char* file : kOptionalFiles) fetch(file);
  }

 private:
  void fetch_shards() {
    if (!fetch(kIndex)) {
      throw InputError(
          "{} has neither {} nor {}. Only safetensors weights can be read: choose a repository "
          "that has them, or save the model with transformers and give that folder",
          model_, kWeights, kIndex);
    }
    for (const std::string& shard : shard_names(snapshot_->folder / kIndex)) {
      if (fetch(shard)) continue;
      throw InputError("{} lacks {}, which its {} names. Choose a complete copy of the model",
                       model_, shard, kIndex);
    }
  }

  // False if the repository has no such file. The first file fixes the commit of the others.
  bool fetch(const std::string& file) {
    if (snapshot_ && !snapshot_->has(file) && snapshot_->lacks(file)) return false;
    const std::string revision = snapshot_ ? snapshot_->folder.filename().string() : "main";
    FileProgress progress{.sink = progress_, .last = {.file = file}};
    int32_t status = 0;
    const bridge::Result result =
        bridge::call(bridge::wl_hub_download, hub_.get(), bridge::borrow(model_),
                     bridge::borrow(revision), bridge::borrow(file), silence_seconds_,
                     bridge::Progress{&progress, FileProgress::report}, &status);
    if (result.ok) {
      progress.finish();
      if (!snapshot_) snapshot_ = Snapshot{fs::path(result.text).parent_path()};
      return true;
    }
    if (status == 404) return false;
    if (status == 401 || status == 403) {
      throw InputError(
          "'{0}' is not a folder, and the Hub refuses its {1} (HTTP {2}). Check the spelling. For "
          "a gated or private model, ask for access at https://huggingface.co/{0} and set HF_TOKEN",
          model_, file, status);
    }
    throw InputError(
        "cannot download {} of {}: {}. Check the network and the free disk space, then try again; "
        "finished files are kept",
        file, model_, result.text);
  }

  std::string model_;
  const DownloadSink* progress_;
  uint32_t silence_seconds_ = silence_seconds();
  bridge::Owned<bridge::Hub> hub_;
  std::optional<Snapshot> snapshot_;
};

}  // namespace

fs::path resolve_model(const std::string& name, bool with_weights, const DownloadSink& progress) {
  std::error_code missing;
  const fs::file_status status = fs::status(name, missing);
  if (fs::is_directory(status)) return name;
  if (fs::exists(status)) {
    throw InputError("'{}' is a file. Give the folder that holds {} and the safetensors files",
                     name, kConfig);
  }
  if (!is_hub_id(name)) {
    throw InputError(
        "cannot open the folder '{}': {}. Give a model's folder, or a Hub id such as "
        "HuggingFaceTB/SmolLM2-360M-Instruct",
        name, missing.message());
  }

  const std::optional<Snapshot> cached = find_cached(name, with_weights);
  if (cached && (cached->knows_optional_files() || hub_is_switched_off())) return cached->folder;
  if (hub_is_switched_off()) {
    throw InputError(
        "'{}' is neither a folder nor completely in the Hugging Face cache, and HF_HUB_OFFLINE is "
        "set. Unset it to download the model",
        name);
  }
  if (!cached) return Download(name, progress).run(with_weights);
  try {
    Download(name, progress).complete(*cached);
  } catch (const InputError& error) {
    log(LogLevel::kWarning, "using the cached part of {}: {}", name, error.what());
  }
  return cached->folder;
}

}  // namespace warploom
