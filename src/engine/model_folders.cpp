#include "engine/model_folders.h"

#include <filesystem>

#include "models/families.h"
#include "models/quantization_config.h"

namespace warploom {
namespace {

// A folder is left to the engine.
void check_before_download(const std::string& name, const DownloadSink& progress,
                           const std::string& revision) {
  if (std::error_code missing; std::filesystem::exists(name, missing)) return;
  const std::filesystem::path folder = resolve_model(name, false, progress, revision);
  const HfConfig config(folder / "config.json");
  describe(config);
  read_quantization(config, folder);
}

}  // namespace

EngineOptions with_folders(EngineOptions options, const std::string& name,
                           const DownloadSink& progress, const std::string& revision) {
  const bool with_weights = !options.random_weights;
  const std::string drafter = options.speculative_model.string();
  if (with_weights) {
    check_before_download(name, progress, revision);
    if (options.speculate == Speculation::kDraft && !drafter.empty()) {
      check_before_download(drafter, progress, {});
    }
  }
  options.folder = resolve_model(name, with_weights, progress, revision);
  if (!drafter.empty()) options.speculative_model = resolve_model(drafter, with_weights, progress);
  return options;
}

}  // namespace warploom
