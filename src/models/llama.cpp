// Llama 1 to 3.3, and the many models that reuse its type, such as SmolLM2.
#include "models/families.h"
#include "models/llama_layout.h"

namespace warploom {

ModelSpec llama(const HfConfig& config) {
  const bool attention_bias = config.get_bool("attention_bias", false);
  return llama_layout(config, {.vocabulary = 32'000,
                               .max_positions = 2048,
                               .mlp_width = 11'008,
                               .qkv_bias = attention_bias,
                               .output_bias = attention_bias,
                               .mlp_bias = config.get_bool("mlp_bias", false)});
}

}  // namespace warploom
