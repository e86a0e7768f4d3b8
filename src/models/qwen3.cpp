// Qwen3: Llama with an RMS norm on each query and key head.
#include "models/families.h"
#include "models/llama_layout.h"
#include "models/settings.h"

namespace warploom {

ModelSpec qwen3(const HfConfig& config) {
  const bool attention_bias = config.get_bool("attention_bias", false);
  ModelSpec model = llama_layout(config, {.vocabulary = 151'936,
                                          .max_positions = 32'768,
                                          .mlp_width = 22'016,
                                          .kv_heads = 32,
                                          .head_dim = 128,
                                          .qkv_bias = attention_bias,
                                          .output_bias = attention_bias,
                                          .head_norms = true});
  apply_qwen_sliding_window(config, model);
  return model;
}

}  // namespace warploom
