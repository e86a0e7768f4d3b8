#include "text/hub_cache.h"

#include <algorithm>
#include <fstream>

#include "base/log.h"
#include "checkpoint/safetensors.h"
#include "text/bridge.h"

namespace warploom::hub {
namespace {

namespace fs = std::filesystem;

fs::path cache_folder() { return bridge::call(bridge::wl_hub_cache).text; }

std::string cache_name(const Source& source) {
  std::string name = "models--" + source.id;
  if (const size_t slash = name.find('/'); slash != std::string::npos) name.replace(slash, 1, "--");
  return name;
}

// Hugging Face's clients leave an empty file here for one that the commit lacks.
fs::path absence_mark(const fs::path& snapshot, const std::string& file) {
  return snapshot.parent_path().parent_path() / ".no_exist" / snapshot.filename() / file;
}

}  // namespace

bool Snapshot::has(const std::string& file) const { return fs::exists(folder / file); }

bool Snapshot::has_weights() const {
  if (has(kWeights)) return true;
  return has(kIndex) && std::ranges::all_of(needed_shards(folder / kIndex),
                                            [&](const std::string& shard) { return has(shard); });
}

bool Snapshot::lacks(const std::string& file) const {
  return fs::exists(absence_mark(folder, file));
}

void Snapshot::mark_absent(const std::string& file) const {
  const fs::path path = absence_mark(folder, file);
  std::error_code ignored;
  fs::create_directories(path.parent_path(), ignored);
  const std::ofstream mark(path);
}

bool Snapshot::knows_optional_files() const {
  return std::ranges::all_of(kOptionalFiles,
                             [&](const char* file) { return has(file) || lacks(file); });
}

Snapshot snapshot_of(const fs::path& repository, const std::string& revision) {
  std::string commit;
  if (!(std::ifstream(repository / "refs" / revision) >> commit)) commit = revision;
  return {repository / "snapshots" / commit};
}

std::optional<Snapshot> find_cached(const Source& source, bool with_weights) {
  Snapshot snapshot = snapshot_of(cache_folder() / cache_name(source), source.revision);
  if (!snapshot.has(kConfig) || (with_weights && !snapshot.has_weights())) return {};
  return snapshot;
}

OpenFile wait_for_turn(const Source& source) {
  const fs::path folder = cache_folder() / ".locks" / cache_name(source);
  std::error_code left_to_the_download;
  fs::create_directories(folder, left_to_the_download);
  OpenFile lock = open_to_append(folder / "warploom.lock");
  if (lock && !lock_file(lock.get(), /*wait=*/false)) {
    log(LogLevel::kWarning, "waiting for another download of {}", source.id);
    lock_file(lock.get(), /*wait=*/true);
  }
  return lock;
}

}  // namespace warploom::hub
