// Gemma 2 and 3: most layers slide, and norms multiply by one more than their weights.
#include "models/gemma.h"

#include <cmath>

#include "models/families.h"
#include "models/settings.h"

namespace warploom {
namespace {

constexpr Range<double> kCapRange{1e-3, 1e6};

// Null switches it off.
float read_cap(const HfConfig& config, const char* key, double fallback) {
  return config.is_null(key) ? 0 : static_cast<float>(config.get_number(key, kCapRange, fallback));
}

void finish_early_gemma(const HfConfig& config, float score_cap, ModelSpec& model) {
  config.require("use_bidirectional_attention", false);
  const double scalar = config.get_number("query_pre_attn_scalar", kCapRange, 256);
  for (LayerSpec& layer : model.layers) {
    auto& attention = std::get<AttentionSpec>(layer.attention);
    attention.scale = static_cast<float>(1 / std::sqrt(scalar));
    attention.score_cap = score_cap;
  }
  add_one_to_norms(model);
}

}  // namespace

ModelSpec gemma_layout(const HfConfig& config, LlamaLayout& layout) {
  layout.hidden = 2304;
  layout.mlp_width = 9216;
  layout.query_heads = 8;
  layout.kv_heads = 4;
  layout.head_dim = 256;
  layout.tied = true;
  layout.activation_key = "hidden_activation";
  layout.activation = "gelu_pytorch_tanh";
  layout.qkv_bias = layout.output_bias = config.get_bool("attention_bias", false);
  ModelSpec model = llama_layout(config, layout);
  const int hidden = model.shape.hidden;
  model.outgrows_float16 = true;
  model.embedding_scale = static_cast<float>(std::sqrt(hidden));
  model.logit_cap = read_cap(config, "final_logit_softcapping", 0);
  for (int i = 0; LayerSpec& layer : model.layers) {
    const WeightPath path = layer_path(i++);
    const float epsilon = layer.mlp_norm.epsilon;
    layer.after_attention = layer.mlp_norm;
    layer.mlp_norm = (path / "pre_feedforward_layernorm").rms_norm(hidden, epsilon);
    layer.after_mlp = (path / "post_feedforward_layernorm").rms_norm(hidden, epsilon);
  }
  if (layout.rope_keys.layers == RopeKeys::Layers::kFull) {
    model.sliding_rope =
        read_rope(config, {.theta = 10'000}, {RopeKeys::Layers::kSliding}, model.shape);
  }
  return model;
}

ModelSpec gemma2(const HfConfig& config) {
  LlamaLayout layout{.vocabulary = 256'000, .max_positions = 8192, .layers = 26};
  ModelSpec model = gemma_layout(config, layout);
  model.logit_cap = read_cap(config, "final_logit_softcapping", 30);
  apply_sliding_window(config, {.period = 2}, model);
  finish_early_gemma(config, read_cap(config, "attn_logit_softcapping", 50), model);
  return model;
}

ModelSpec gemma3(const HfConfig& config) {
  LlamaLayout layout{.vocabulary = 262'208,
                     .max_positions = 131'072,
                     .layers = 26,
                     .rope = {.theta = 1e6},
                     .rope_keys = {RopeKeys::Layers::kFull},
                     .head_norms = true};
  ModelSpec model = gemma_layout(config, layout);
  const int period = config.get_int("sliding_window_pattern", kLayersRange, 6);
  apply_sliding_window(config, {.first_layer = period - 1, .period = period, .inverted = true},
                       model);
  finish_early_gemma(config, 0, model);
  return model;
}

}  // namespace warploom
