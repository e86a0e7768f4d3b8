// Qwen2 and 2.5: Llama with biases on q, k and v, which no key of the config announces.
#include "models/families.h"
#include "models/llama_layout.h"
#include "models/settings.h"

namespace warploom {

ModelSpec qwen2(const HfConfig& config) {
  ModelSpec model = llama_layout(config, {.vocabulary = 151'936,
                                          .max_positions = 32'768,
                                          .mlp_width = 22'016,
                                          .kv_heads = 32,
                                          .qkv_bias = true});
  apply_qwen_sliding_window(config, model);
  return model;
}

}  // namespace warploom
