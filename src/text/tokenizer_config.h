#pragma once

#include <filesystem>
#include <map>
#include <string>

namespace warploom {

// What a checkpoint says about its text beside tokenizer.json. Every file is optional.
struct TokenizerConfig {
  std::map<std::string, std::string> special_tokens;  // "eos_token": "</s>", and so on.
  std::map<std::string, std::string> chat_templates;  // By name; a lone one is "default".
  std::filesystem::path template_file;                // Where the default one lies.
};

// Gives the files the precedence that `transformers` gives them.
TokenizerConfig read_tokenizer_config(const std::filesystem::path& folder);

}  // namespace warploom
