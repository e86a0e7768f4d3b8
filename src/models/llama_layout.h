// The layout that Llama set and most families keep: RMS norms, RoPE, grouped-query attention and a
// gated MLP, under the same tensor names.
#pragma once

#include <optional>

#include "checkpoint/hf_config.h"
#include "layers/model_spec.h"
#include "models/rope_settings.h"

namespace warploom {

struct LlamaLayout {
  // What the family's absent keys mean.
  int vocabulary = 0;
  int max_positions = 0;
  int layers = 32;
  int hidden = 4096;
  int mlp_width = 0;
  int query_heads = 32;
  std::optional<int> kv_heads;  // None: as many as query heads.
  std::optional<int> head_dim;  // None: the hidden size over the query heads.
  double epsilon = 1e-6;
  RopeSpec rope{.theta = 10'000};
  RopeKeys rope_keys;
  bool tied = false;
  const char* activation_key = "hidden_act";
  const char* activation = "silu";

  bool qkv_bias = false;
  bool output_bias = false;
  bool mlp_bias = false;
  bool head_norms = false;  // On each query and key head, before RoPE.
};

ModelSpec llama_layout(const HfConfig& config, const LlamaLayout& layout);
// The same without attention and MLPs, and without the shape's `kv_heads` and `head_dim`.
ModelSpec llama_frame(const HfConfig& config, const LlamaLayout& layout);

// For families that store each norm's weights less one.
void add_one_to_norms(ModelSpec& model);

WeightPath layer_path(int layer);
AttentionSpec llama_attention(int layer, const ModelSpec& model, KvShape heads,
                              const LlamaLayout& layout);
LayerSpec layer_norms(int layer, int hidden, float epsilon);

struct GatedMlp {
  int width = 0;
  Activation activation = Activation::kNone;
  bool bias = false;
  const char* gate = "gate_proj";
  const char* up = "up_proj";
  const char* down = "down_proj";
};

MlpSpec gated_mlp(const WeightPath& path, int hidden, const GatedMlp& mlp);

}  // namespace warploom
