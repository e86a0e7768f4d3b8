#include "models/llama_layout.h"

#include "base/error.h"
#include "models/settings.h"

namespace warploom {
namespace {

ModelShape read_shape(const HfConfig& config, const LlamaLayout& layout) {
  return {
      .vocabulary = config.get_int("vocab_size", kVocabularyRange, layout.vocabulary),
      .max_positions =
          config.get_int("max_position_embeddings", kPositionsRange, layout.max_positions),
      .layers = config.get_int("num_hidden_layers", kLayersRange, layout.layers),
      .hidden = config.get_int("hidden_size", kHiddenRange, layout.hidden),
      .mlp_width = config.get_int("intermediate_size", kMlpWidthRange, layout.mlp_width),
      .query_heads = config.get_int("num_attention_heads", kHeadsRange, layout.query_heads),
  };
}

void read_heads(const HfConfig& config, const LlamaLayout& layout, ModelShape& shape) {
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
}

}  // namespace

WeightPath layer_path(int layer) { return WeightPath("model.layers") / layer; }

AttentionSpec llama_attention(int layer, const ModelSpec& model, KvShape heads,
                              const LlamaLayout& layout) {
  const WeightPath path = layer_path(layer) / "self_attn";
  const int hidden = model.shape.hidden;
  const int query_width = model.shape.query_heads * heads.head_dim;
  const int kv_width = heads.kv_heads * heads.head_dim;
  AttentionSpec spec{
      .qkv = {(path / "q_proj").projection(query_width, hidden, layout.qkv_bias),
              (path / "k_proj").projection(kv_width, hidden, layout.qkv_bias),
              (path / "v_proj").projection(kv_width, hidden, layout.qkv_bias)},
      .output = (path / "o_proj").projection(hidden, query_width, layout.output_bias),
  };
  if (layout.head_norms) {
    spec.query_norm = (path / "q_norm").rms_norm(heads.head_dim, model.final_norm.epsilon);
    spec.key_norm = (path / "k_norm").rms_norm(heads.head_dim, model.final_norm.epsilon);
  }
  return spec;
}

void add_one_to_norms(ModelSpec& model) {
  const auto add_one = [](NormSpec& norm) {
    norm.weight.kind = TensorSpec::Kind::kBias;
    norm.weight.offset = 1;
  };
  const auto add_to_any = [&](std::optional<NormSpec>& norm) {
    if (norm) add_one(*norm);
  };
  add_one(model.final_norm);
  for (LayerSpec& layer : model.layers) {
    add_one(layer.attention_norm);
    add_one(layer.mlp_norm);
    add_to_any(layer.after_attention);
    add_to_any(layer.after_mlp);
    if (auto* attention = std::get_if<AttentionSpec>(&layer.attention)) {
      add_to_any(attention->query_norm);
      add_to_any(attention->key_norm);
    }
  }
}

LayerSpec layer_norms(int layer, int hidden, float epsilon) {
  const WeightPath path = layer_path(layer);
  return {.attention_norm = (path / "input_layernorm").rms_norm(hidden, epsilon),
          .mlp_norm = (path / "post_attention_layernorm").rms_norm(hidden, epsilon)};
}

MlpSpec gated_mlp(const WeightPath& path, int hidden, const GatedMlp& mlp) {
  return {.gate = (path / mlp.gate).projection(mlp.width, hidden, mlp.bias),
          .up = (path / mlp.up).projection(mlp.width, hidden, mlp.bias),
          .down = (path / mlp.down).projection(hidden, mlp.width, mlp.bias),
          .activation = mlp.activation};
}

ModelSpec llama_frame(const HfConfig& config, const LlamaLayout& layout) {
  ModelShape shape = read_shape(config, layout);
  const RopeSpec rope = read_rope(config, layout.rope, layout.rope_keys, shape);
  const float epsilon = read_epsilon(config, "rms_norm_eps", layout.epsilon);

  ModelSpec model{
      .shape = shape,
      .token_embedding = WeightPath("model.embed_tokens").matrix(shape.vocabulary, shape.hidden),
      .rope = rope,
      .final_norm = WeightPath("model.norm").rms_norm(shape.hidden, epsilon),
      .head = WeightPath("lm_head").matrix(shape.vocabulary, shape.hidden),
      .tied = config.get_bool("tie_word_embeddings", layout.tied),
      .naming = {.optional_prefix = "model.", .ignored_suffixes = {"rotary_emb.inv_freq"}},
  };
  for (int i = 0; i < shape.layers; ++i)
    model.layers.push_back(layer_norms(i, shape.hidden, epsilon));
  return model;
}

ModelSpec llama_layout(const HfConfig& config, const LlamaLayout& layout) {
  ModelSpec model = llama_frame(config, layout);
  ModelShape& shape = model.shape;
  read_heads(config, layout, shape);
  const GatedMlp mlp{shape.mlp_width,
                     read_activation(config, layout.activation_key, layout.activation),
                     layout.mlp_bias};
  for (int i = 0; i < shape.layers; ++i) {
    LayerSpec& layer = model.layers[i];
    layer.attention = llama_attention(i, model, shape.heads(false), layout);
    layer.mlp = gated_mlp(layer_path(i) / "mlp", shape.hidden, mlp);
  }
  return model;
}

}  // namespace warploom
