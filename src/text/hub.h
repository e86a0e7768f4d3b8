#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <string>

namespace warploom {

struct DownloadProgress {
  std::string file;  // Its name in the repository.
  uint64_t done_bytes = 0;
  uint64_t total_bytes = 0;
};

// Called only for files that are really fetched, one file after another, on the caller's thread.
// A file's last call, and only that, has done_bytes == total_bytes.
using DownloadSink = std::function<void(const DownloadProgress&)>;

// The folder of a model. `name` is a folder, or a Hugging Face id such as "org/model", whose files
// are fetched into the standard cache. Without `with_weights` those are only the small ones: the
// configs, the tokenizer and the chat templates. A model that is all there needs no network.
//
// A branch, tag or commit is given as "org/model@revision" or in `revision`, and is else "main".
// Honours HF_HUB_OFFLINE, HF_TOKEN, HF_HOME, HF_HUB_CACHE, HF_ENDPOINT and
// HF_HUB_DOWNLOAD_TIMEOUT. Throws InputError, which names the cause and the remedy.
std::filesystem::path resolve_model(const std::string& name, bool with_weights,
                                    const DownloadSink& progress = {},
                                    const std::string& revision = {});

}  // namespace warploom
