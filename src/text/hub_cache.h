// The folders in which Hugging Face's clients keep what they have downloaded.
#pragma once

#include <array>
#include <filesystem>
#include <optional>
#include <string>

#include "base/os.h"

namespace warploom::hub {

inline constexpr const char* kConfig = "config.json";
inline constexpr const char* kWeights = "model.safetensors";
inline constexpr const char* kIndex = "model.safetensors.index.json";
inline constexpr const char* kMain = "main";

// A repository may lack any of these.
inline constexpr std::array kOptionalFiles{
    "generation_config.json", "special_tokens_map.json",
    "chat_template.jinja",    "additional_chat_templates/tool_use.jinja",
    "chat_template.json",     "tokenizer_config.json",
    "processor_config.json",  "quantize_config.json",
    "quant_config.json",      "hf_quant_config.json",
    "tokenizer.json"};

// A model on the Hub.
struct Source {
  std::string id;
  std::string revision;

  std::string label() const { return revision == kMain ? id : id + '@' + revision; }
};

// One commit of a model in the cache: models--org--name/snapshots/COMMIT.
struct Snapshot {
  std::filesystem::path folder;

  bool has(const std::string& file) const;
  bool has_weights() const;

  // Whether the commit is known to be without it.
  bool lacks(const std::string& file) const;
  void mark_absent(
      const std::string& file) const;  // Failing costs only a request at the next start.
  // Other programs fetch only the files that they want, so a missing one may yet exist.
  bool knows_optional_files() const;
};

// `repository` is a models--org--name. A commit needs no entry in its refs.
Snapshot snapshot_of(const std::filesystem::path& repository, const std::string& revision);

// The revision's cached commit, if an engine could start from it.
std::optional<Snapshot> find_cached(const Source& source, bool with_weights);

// Servers that start together download in turn, so the later ones find every file there. hf-hub's
// own locks keep files whole, but it gives up on one after 10 s. The turn ends with the result.
OpenFile wait_for_turn(const Source& source);

}  // namespace warploom::hub
