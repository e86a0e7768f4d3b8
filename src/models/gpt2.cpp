// GPT-2: learned positions, layer norms, biases everywhere and an MLP without a gate.
#include "base/error.h"
#include "models/families.h"
#include "models/settings.h"

namespace warploom {
namespace {

ModelShape read_shape(const HfConfig& config) {
  // transformers also takes the other families' names for these keys, and prefers them.
  const auto key = [&](const char* common, const char* own) {
    return config.has(common) ? common : own;
  };
  ModelShape shape{
      .vocabulary = config.get_int("vocab_size", kVocabularyRange, 50'257),
      .max_positions =
          config.get_int(key("max_position_embeddings", "n_positions"), kPositionsRange, 1024),
      .layers = config.get_int(key("num_hidden_layers", "n_layer"), kLayersRange, 12),
      .hidden = config.get_int(key("hidden_size", "n_embd"), kHiddenRange, 768),
  };
  const char* heads_key = key("num_attention_heads", "n_head");
  shape.query_heads = shape.kv_heads = config.get_int(heads_key, kHeadsRange, 12);
  shape.head_dim = shape.hidden / shape.query_heads;
  shape.mlp_width = config.get_int("n_inner", kMlpWidthRange, 4 * shape.hidden);
  if (shape.hidden % shape.query_heads != 0 || shape.head_dim > kHeadDimRange.max) {
    config.refuse(heads_key, fmt::format("it must divide the width {} into heads of at most {}",
                                         shape.hidden, kHeadDimRange.max));
  }
  if (shape.head_dim % 2 != 0) {  // The kernels take a head's values in pairs.
    config.refuse(heads_key,
                  fmt::format("only even head sizes are supported, and the width {} gives {}",
                              shape.hidden, shape.head_dim));
  }
  return shape;
}

// GPT-2's name for a linear layer that stores its weight as [inputs, outputs].
ProjectionSpec conv1d(const WeightPath& path, int outputs, int inputs) {
  ProjectionSpec projection = path.projection(outputs, inputs, /*has_bias=*/true);
  projection.weight.kind = TensorSpec::Kind::kTransposed;
  return projection;
}

}  // namespace

ModelSpec gpt2(const HfConfig& config) {
  config.require("scale_attn_weights", true);
  config.require("scale_attn_by_inverse_layer_idx", false);
  config.require("add_cross_attention", false);
  // `reorder_and_upcast_attn` asks for scores in FP32, which ours always are.
  const ModelShape shape = read_shape(config);
  const int hidden = shape.hidden;
  const float epsilon = read_epsilon(config, "layer_norm_epsilon", 1e-5);
  const Activation activation = read_activation(config, "activation_function", "gelu_new");

  const WeightPath root("transformer");
  ModelSpec model{
      .shape = shape,
      .token_embedding = (root / "wte").matrix(shape.vocabulary, hidden),
      .position_embedding = (root / "wpe").matrix(shape.max_positions, hidden),
      .final_norm = (root / "ln_f").layer_norm(hidden, epsilon),
      .head = WeightPath("lm_head").matrix(shape.vocabulary, hidden),
      .tied = config.get_bool("tie_word_embeddings", true),
      .naming = {.optional_prefix = "transformer.",
                 .ignored_suffixes = {".attn.bias", ".attn.masked_bias"}},
  };
  for (int i = 0; i < shape.layers; ++i) {
    const WeightPath layer = root / "h" / i;
    model.layers.push_back({
        .attention_norm = (layer / "ln_1").layer_norm(hidden, epsilon),
        .attention = AttentionSpec{.qkv = {conv1d(layer / "attn.c_attn", 3 * hidden, hidden)},
                                   .output = conv1d(layer / "attn.c_proj", hidden, hidden)},
        .mlp_norm = (layer / "ln_2").layer_norm(hidden, epsilon),
        .mlp = MlpSpec{.up = conv1d(layer / "mlp.c_fc", shape.mlp_width, hidden),
                       .down = conv1d(layer / "mlp.c_proj", hidden, shape.mlp_width),
                       .activation = activation},
    });
  }
  return model;
}

}  // namespace warploom
