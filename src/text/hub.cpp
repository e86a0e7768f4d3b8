#include "text/hub.h"

#include <algorithm>
#include <cctype>
#include <charconv>
#include <cstdlib>
#include <exception>
#include <memory>
#include <optional>
#include <utility>

#include "base/error.h"
#include "base/log.h"
#include "base/os.h"
#include "checkpoint/model_file.h"
#include "checkpoint/safetensors.h"
#include "text/bridge.h"
#include "text/hub_cache.h"

namespace warploom {

namespace fs = std::filesystem;

namespace hub {
namespace {

constexpr uint32_t kDefaultSilenceSeconds = 30;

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

// It becomes a path in the cache, so Git's rules for a name matter here.
void check_revision(const std::string& revision) {
  if (!revision.empty() && !revision.starts_with('/') && revision.find("..") == std::string::npos &&
      std::ranges::none_of(revision, [](unsigned char c) { return c <= ' '; })) {
    return;
  }
  throw InputError("the revision is '{}'; give a branch, a tag or a commit", revision);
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
  Download(Source source, const DownloadSink& progress)
      : source_(std::move(source)), progress_(&progress) {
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
      throw InputError(
          "'{}' is neither a folder nor a Hub model with a {}. Check the spelling{}. In place of "
          "GGUF files or an adapter, give the model that they were made from",
          source_.label(), kConfig, source_.revision == kMain ? "" : ", of the revision too");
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
          "{} has neither {} nor {}. Only safetensors weights are read, not pytorch_model.bin or "
          "GGUF: choose a repository or revision that has them, or save the model with "
          "transformers and give that folder",
          source_.label(), kWeights, kIndex);
    }
    for (const std::string& shard : needed_shards(snapshot_->folder / kIndex)) {
      if (fetch(shard)) continue;
      throw InputError("{} lacks {}, which its {} names. Choose a complete copy of the model",
                       source_.label(), shard, kIndex);
    }
  }

  // False if the repository has no such file. The first file fixes the commit of the others.
  bool fetch(const std::string& file) {
    if (snapshot_ && !snapshot_->has(file) && snapshot_->lacks(file)) return false;
    const std::string revision =
        snapshot_ ? snapshot_->folder.filename().string() : source_.revision;
    FileProgress progress{.sink = progress_, .last = {.file = file}};
    int32_t status = 0;
    const bridge::Result result =
        bridge::call(bridge::wl_hub_download, hub_.get(), bridge::borrow(source_.id),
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
          source_.id, file, status);
    }
    throw InputError(
        "cannot download {} of {}: {}. Check the network and the free disk space, then try again; "
        "finished files are kept",
        file, source_.label(), result.text);
  }

  Source source_;
  const DownloadSink* progress_;
  uint32_t silence_seconds_ = silence_seconds();
  bridge::Owned<bridge::Hub> hub_;
  std::optional<Snapshot> snapshot_;
};

fs::path from_hub(const Source& source, bool with_weights, const DownloadSink& progress) {
  ensure_home_variable();  // For hf-hub's cache and token.
  std::optional<Snapshot> cached = find_cached(source, with_weights);
  OpenFile turn;
  if (!cached && with_weights && !hub_is_switched_off()) {
    turn = wait_for_turn(source);
    cached = find_cached(source, with_weights);
  }
  if (cached && (cached->knows_optional_files() || hub_is_switched_off())) return cached->folder;
  if (hub_is_switched_off()) {
    throw InputError(
        "'{}' is neither a folder nor completely in the Hugging Face cache, and HF_HUB_OFFLINE is "
        "set. Unset it to download the model",
        source.label());
  }
  if (!cached) return Download(source, progress).run(with_weights);
  try {
    Download(source, progress).complete(*cached);
  } catch (const InputError& error) {
    log(LogLevel::kWarning, "using the cached part of {}: {}", source.label(), error.what());
  }
  return cached->folder;
}

// A folder without a config is left for the model's reader to refuse, unless more can be said.
fs::path from_folder(const fs::path& folder, const std::string& revision) {
  if (is_listed(folder / kConfig)) {
    if (revision == kMain) return folder;
    log(LogLevel::kWarning, "the revision {} has no effect on a folder", revision);
  } else if (is_listed(folder / "snapshots")) {
    return snapshot_of(folder, revision).folder;
  } else if (!is_listed(folder / "adapter_config.json")) {
    refuse_other_formats_in(folder);
  }
  return folder;
}

}  // namespace
}  // namespace hub

fs::path resolve_model(const std::string& name, bool with_weights, const DownloadSink& progress,
                       const std::string& revision) {
  const size_t at = name.find('@');
  hub::Source source{name.substr(0, at), revision.empty() ? hub::kMain : revision};
  hub::check_revision(source.revision);
  std::error_code missing;
  const fs::file_status status = fs::status(name, missing);
  if (fs::is_directory(status)) return hub::from_folder(name, source.revision);
  if (fs::exists(status)) {
    refuse_other_format_by_name(name);
    throw InputError("'{}' is a file. Give the folder that holds {} and the safetensors files",
                     name, hub::kConfig);
  }
  if (!hub::is_hub_id(source.id)) {
    throw InputError(
        "cannot open the folder '{}': {}. Give a model's folder, or a Hub id such as "
        "HuggingFaceTB/SmolLM2-360M-Instruct",
        name, missing.message());
  }
  if (at != std::string::npos) {
    source.revision = name.substr(at + 1);
    hub::check_revision(source.revision);
    if (!revision.empty() && revision != source.revision) {
      throw InputError("'{}' has a revision, and so has --revision {}; give one", name, revision);
    }
  }
  return hub::from_hub(source, with_weights, progress);
}

}  // namespace warploom
