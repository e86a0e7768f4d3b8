// Mistral: Llama without biases, with a sliding window unless the config turns it off.
#include "models/families.h"
#include "models/llama_layout.h"
#include "models/settings.h"

namespace warploom {

ModelSpec mistral(const HfConfig& config) {
  ModelSpec model = llama_layout(
      config, {.vocabulary = 32'000, .max_positions = 131'072, .mlp_width = 14'336, .kv_heads = 8});
  apply_sliding_window(config, {}, model);
  return model;
}

}  // namespace warploom
