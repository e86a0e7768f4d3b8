#include "models/llama_layout.h"

#include "base/error.h"
#include "models/settings.h"

namespace warploom {
namespace {

ModelShape read_shape(const HfConfig& config, const LlamaLayout& layout) {
  ModelShape shape{
      .vocabulary = config.get_int("vocab_size", kVocabularyRange, layout.vocabulary),
      .max_positions =
          config.get_int("max_position_embeddings", kPositionsRange, layout.max_positions),
      .layers = config.get_int("num_hidden_layers", kLayersRange, 32),
      .hidden = config.get_int("hidden_size", kHiddenRange, 4096),
      .mlp_width = config.get_int("intermediate_size", kMlpWidthRange, layout.mlp_width),
      .query_heads = config.get_int("num_attention_heads", kHeadsRange, 32),
  };
  constexpr const char* kKvHeads = "num_key_value_heads";
  shape.kv_heads =
      config.is_null(kKvHeads)
          ? shape.query_heads
          : config.get_int(kKvHeads, kHeadsRange, layout.kv_heads.value_or(shape.query_heads));
  if (shape.query_heads % shape.kv_heads != 0) {
    config.refuse(kKvHeads, fmt::format("set it to a divisor of num_attention_heads, which is {}",
                                        shape.query_heads));
  }
  shape.head_dim = config.get_int("head_dim", kHeadDimRange,
                                  layout.head_dim.value_or(shape.hidden / shape.query_heads));
  if (shape.head_dim % 2 != 0) {
    config.refuse("head_dim", fmt::format("RoPE needs an even head size, not {}", shape.head_dim));
  }
  return shape;
}

AttentionSpec attention(const WeightPath& path, const ModelShape& shape, const LlamaLayout& layout,
                        float epsilon) {
  const int query_width = shape.query_heads * shape.head_dim;
  const int kv_width = shape.kv_heads * shape.head_dim;
  AttentionSpec spec{
      .qkv = {(path / "q_proj").projection(query_width, shape.hidden, layout.qkv_bias),
              (path / "k_proj").projection(kv_width, shape.hidden, layout.qkv_bias),
              (path / "v_proj").projection(kv_width, shape.hidden, layout.qkv_bias)},
      .output = (path / "o_proj").projection(shape.hidden, query_width, layout.output_bias),
  };
  if (layout.head_norms) {
    spec.query_norm = (path / "q_norm").rms_norm(shape.head_dim, epsilon);
    spec.key_norm = (path / "k_norm").rms_norm(shape.head_dim, epsilon);
  }
  return spec;
}

MlpSpec gated_mlp(const WeightPath& path, const ModelShape& shape, bool bias,
                  Activation activation) {
  return {.gate = (path / "gate_proj").projection(shape.mlp_width, shape.hidden, bias),
          .up = (path / "up_proj").projection(shape.mlp_width, shape.hidden, bias),
          .down = (path / "down_proj").projection(shape.hidden, shape.mlp_width, bias),
          .activation = activation};
}

}  // namespace

ModelSpec llama_layout(const HfConfig& config, const LlamaLayout& layout) {
  ModelShape shape = read_shape(config, layout);
  const RopeSpec rope = read_rope(config, shape);
  const float epsilon = read_epsilon(config, "rms_norm_eps", 1e-6);
  const Activation activation = read_activation(config, "hidden_act", "silu");

  ModelSpec model{
      .shape = shape,
      .token_embedding = WeightPath("model.embed_tokens").matrix(shape.vocabulary, shape.hidden),
      .rope = rope,
      .final_norm = WeightPath("model.norm").rms_norm(shape.hidden, epsilon),
      .head = WeightPath("lm_head").matrix(shape.vocabulary, shape.hidden),
      .tied = config.get_bool("tie_word_embeddings", false),
      .naming = {.optional_prefix = "model.", .ignored_suffixes = {"rotary_emb.inv_freq"}},
  };
  for (int i = 0; i < shape.layers; ++i) {
    const WeightPath layer = WeightPath("model.layers") / i;
    model.layers.push_back({
        .attention_norm = (layer / "input_layernorm").rms_norm(shape.hidden, epsilon),
        .attention = attention(layer / "self_attn", shape, layout, epsilon),
        .mlp_norm = (layer / "post_attention_layernorm").rms_norm(shape.hidden, epsilon),
        .mlp = gated_mlp(layer / "mlp", shape, layout.mlp_bias, activation),
    });
  }
  return model;
}

}  // namespace warploom
