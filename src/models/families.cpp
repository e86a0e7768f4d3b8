#include "models/families.h"

#include <algorithm>
#include <array>

#include "base/error.h"
#include "checkpoint/safetensors.h"

namespace warploom {
namespace {

struct Family {
  std::string_view model_type;
  ModelSpec (*describe)(const HfConfig&);
  std::string_view wrapper = {};  // The type of the multimodal model around it, if there is one.
};

constexpr std::array kFamilies = {
    Family{"deepseek_v2", deepseek_v2},
    Family{"deepseek_v3", deepseek_v3},
    Family{"gemma2", gemma2},
    Family{"gemma3_text", gemma3, "gemma3"},
    Family{"gemma4_text", gemma4, "gemma4"},
    Family{"gemma4_unified_text", gemma4_unified, "gemma4_unified"},
    Family{"gpt2", gpt2},
    Family{"gpt_oss", gpt_oss},
    Family{"llama", llama},
    Family{"mistral", mistral, "mistral3"},
    Family{"mixtral", mixtral},
    Family{"phi3", phi3},
    Family{"qwen2", qwen2},
    Family{"qwen3", qwen3},
    Family{"qwen3_5_moe_text", qwen3_5_moe, "qwen3_5_moe"},
    Family{"qwen3_5_text", qwen3_5, "qwen3_5"},
    Family{"qwen3_moe", qwen3_moe},
    Family{"qwen3_next", qwen3_next},
};

const Family& family_of(const HfConfig& config) {
  const std::string type = config.get_string("model_type", "");
  std::vector<std::string_view> types;
  for (const Family& family : kFamilies) {
    for (const std::string_view name : {family.wrapper, family.model_type}) {
      if (name.empty()) continue;
      if (name == type) return family;
      if (!name.ends_with("_text")) types.push_back(name);
    }
  }
  config.refuse("model_type",
                fmt::format("choose a model of a supported type: {}", fmt::join(types, ", ")));
}

// A text model that was saved from a multimodal one may keep its names, too.
void look_past_towers(NamingRules& naming) {
  naming.renamed_prefixes = {{"language_model.model.", "model."},
                             {"language_model.lm_head.", "lm_head."},
                             {"model.language_model.", "model."},
                             {"language_model.", "model."}};
  for (const char* tower : kTowers)
    naming.ignored_prefixes.push_back(fmt::format("model.{}", tower));
}

}  // namespace

HfConfig text_config(const HfConfig& config) {
  if (family_of(config).wrapper.empty()) return config;
  return config.section("text_config").value_or(config);
}

ModelSpec describe(const HfConfig& config) {
  const Family& family = family_of(config);
  const HfConfig text = text_config(config);
  if (text.has("model_type") && &family_of(text) != &family) {
    text.refuse("model_type", fmt::format("choose a model in which it is {}", family.model_type));
  }
  if (!family.model_type.starts_with("gemma4") && text.section("per_layer_config")) {
    text.refuse("per_layer_config", "layers must share their sizes, so choose another model");
  }
  text.require("is_causal", true);
  ModelSpec model = family.describe(text);
  model.tied = config.get_bool("tie_word_embeddings", model.tied);
  if (!family.wrapper.empty()) look_past_towers(model.naming);
  return model;
}

}  // namespace warploom
