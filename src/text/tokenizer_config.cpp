#include "text/tokenizer_config.h"

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "checkpoint/json_file.h"
#include "checkpoint/model_file.h"
#include "text/bridge.h"

namespace warploom {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::json;
using Strings = std::map<std::string, std::string>;

constexpr const char* kTemplateFile = "chat_template.jinja";

Json read_if_present(const fs::path& path) {
  return is_listed(path) ? read_sorted_json_file(path) : Json::object();
}

// A token is a string, an object with `content`, or null for none.
void add_special_tokens(const Json& config, Strings& tokens) {
  for (const auto& [key, value] : config.items()) {
    if (!key.ends_with("_token")) continue;
    const Json& content = value.contains("content") ? value["content"] : value;
    if (content.is_string()) tokens[key] = content.get<std::string>();
  }
}

Strings templates_in_json(const Json& config, const fs::path& path) {
  const Json stored = config.value("chat_template", Json());
  if (stored.is_null()) return {};
  if (stored.is_string()) return {{"default", stored.get<std::string>()}};
  try {
    if (stored.is_object()) return stored.get<Strings>();
    Strings templates;
    for (const Json& entry : stored) {
      templates[entry.at("name").get<std::string>()] = entry.at("template").get<std::string>();
    }
    return templates;
  } catch (const Json::exception&) {
    throw InputError("{}: chat_template must be a string or a list of {{name, template}} objects",
                     path.string());
  }
}

Strings templates_in_files(const fs::path& folder) {
  Strings templates;
  const auto add = [&](const std::string& name, const fs::path& path) {
    if (path.extension() != ".jinja" || !is_listed(path)) return;
    const std::string& source = templates[name] = ModelText(path).view();
    if (source != bridge::valid_utf8(source)) {
      throw InputError("{} is not in UTF-8; save it in that encoding", path.string());
    }
  };
  add("default", folder / kTemplateFile);
  std::error_code no_folder;
  for (const auto& entry :
       fs::directory_iterator(folder / "additional_chat_templates", no_folder)) {
    add(entry.path().stem().string(), entry.path());
  }
  return templates;
}

}  // namespace

TokenizerConfig read_tokenizer_config(const fs::path& folder) {
  const fs::path path = folder / "tokenizer_config.json";
  const Json config = read_if_present(path);

  TokenizerConfig result;
  add_special_tokens(config, result.special_tokens);
  add_special_tokens(config.value("extra_special_tokens", Json()), result.special_tokens);
  if (!config.contains("added_tokens_decoder")) {
    add_special_tokens(read_if_present(folder / "special_tokens_map.json"), result.special_tokens);
  }

  result.chat_templates = templates_in_files(folder);
  result.template_file = folder / kTemplateFile;
  // Multimodal models may keep theirs with the processor, in the last two.
  for (const fs::path& file :
       {path, folder / "chat_template.json", folder / "processor_config.json"}) {
    if (result.chat_templates.contains("default")) break;
    result.chat_templates.merge(
        templates_in_json(file == path ? config : read_if_present(file), file));
    result.template_file = file;
  }
  return result;
}

}  // namespace warploom
