// The layout that Llama set and most families keep: RMS norms, RoPE, grouped-query attention and a
// gated MLP, under the same tensor names.
#pragma once

#include <optional>

#include "checkpoint/hf_config.h"
#include "layers/model_spec.h"

namespace warploom {

struct LlamaLayout {
  // What the family's absent keys mean.
  int vocabulary = 0;
  int max_positions = 0;
  int mlp_width = 0;
  std::optional<int> kv_heads;  // None: as many as query heads.
  std::optional<int> head_dim;  // None: the hidden size over the query heads.

  bool qkv_bias = false;
  bool output_bias = false;
  bool mlp_bias = false;
  bool head_norms = false;  // On each query and key head, before RoPE.
};

ModelSpec llama_layout(const HfConfig& config, const LlamaLayout& layout);

}  // namespace warploom
