// Qwen3-Next and Qwen3.5: most layers are recurrent, and the others gate their attention.
#include <algorithm>
#include <vector>

#include "base/error.h"
#include "models/experts_layout.h"
#include "models/families.h"
#include "models/settings.h"

namespace warploom {
namespace {

constexpr Range<int> kTapsRange{1, 16};

std::vector<bool> read_recurrent_layers(const HfConfig& config, int layers) {
  const int period = config.get_int("full_attention_interval", kLayersRange, 4);
  std::vector<bool> recurs =
      read_layer_types(config, layers, "linear_attention",
                       {.first_layer = period - 1, .period = period, .inverted = true});
  if (std::ranges::count(recurs, true) == layers) {
    config.refuse("layer_types",
                  "at least one layer needs full_attention, so choose another model");
  }
  return recurs;
}

DeltaShape read_delta_shape(const HfConfig& config, bool by_key_heads) {
  const DeltaShape shape{config.get_int("linear_num_key_heads", kHeadsRange, 16),
                         config.get_int("linear_num_value_heads", kHeadsRange, 32),
                         config.get_int("linear_key_head_dim", kHeadDimRange, 128),
                         config.get_int("linear_value_head_dim", kHeadDimRange, 128),
                         config.get_int("linear_conv_kernel_dim", kTapsRange, 4),
                         by_key_heads};
  if (shape.value_heads % shape.key_heads != 0) {
    config.refuse("linear_num_value_heads", "set it to a multiple of linear_num_key_heads");
  }
  if (read_activation(config, "hidden_act", "silu") != Activation::kSilu) {
    config.refuse("hidden_act", "recurrent layers take only silu, so choose another model");
  }
  return shape;
}

DeltaSpec delta_layer(const WeightPath& path, const ModelSpec& model) {
  const DeltaShape& shape = model.shape.delta;
  const int keys = shape.key_heads * shape.key_dim;
  const int values = shape.value_heads * shape.value_dim;
  const auto projection = [&](const char* name, int outputs) {
    return (path / name).projection(outputs, model.shape.hidden, false);
  };
  const TensorSpec taps{(path / "conv1d.weight").name(), TensorSpec::Kind::kTaps, shape.taps,
                        2 * keys + values};
  DeltaSpec spec{.inputs = {projection("in_proj_qkv", taps.cols), projection("in_proj_z", values)},
                 .gates = {projection("in_proj_b", shape.value_heads),
                           projection("in_proj_a", shape.value_heads)},
                 .taps = {taps.with_cols({0, keys}), taps.with_cols({keys, keys}),
                          taps.with_cols({2 * keys, values})},
                 .log_rates = (path / "A_log").floats(shape.value_heads),
                 .biases = (path / "dt_bias").floats(shape.value_heads),
                 .norm = (path / "norm").rms_norm(shape.value_dim, model.final_norm.epsilon),
                 .output = (path / "out_proj").projection(model.shape.hidden, values, false)};
  if (shape.by_key_heads) {
    spec.inputs = {projection("in_proj_qkvz", shape.inputs())};
    spec.gates = {projection("in_proj_ba", 2 * shape.value_heads)};
  }
  return spec;
}

ModelSpec hybrid_layout(const HfConfig& config, LlamaLayout layout, bool by_key_heads) {
  layout.max_positions = 32'768;
  layout.query_heads = 16;
  layout.head_dim = 256;
  layout.rope.share = 0.25;
  layout.rope_keys.partial = true;
  layout.qkv_bias = layout.output_bias = config.get_bool("attention_bias", false);
  layout.head_norms = true;
  ModelSpec model = llama_layout(config, layout);
  check_rotary_width(config, model);
  model.shape.delta = read_delta_shape(config, by_key_heads);
  model.naming.ignored_prefixes.emplace_back("mtp.");
  const std::vector<bool> recurs = read_recurrent_layers(config, model.shape.layers);
  for (int i = 0; i < model.shape.layers; ++i) {
    auto& attention = std::get<AttentionSpec>(model.layers[i].attention);
    attention.gated = true;
    auto& [weight, bias] = attention.qkv.front();
    weight.rows *= 2;
    if (bias) bias->cols *= 2;
    if (recurs[i]) model.layers[i].attention = delta_layer(layer_path(i) / "linear_attn", model);
  }
  add_one_to_norms(model);
  return model;
}

// Routed experts, and a shared one with a weight for each token.
void add_experts_to(int layer, const HfConfig& config, bool renormalize, ModelSpec& model) {
  const WeightPath path = layer_path(layer) / "mlp";
  const auto mlp_of = [&](const char* key) {
    return GatedMlp{config.get_int(key, kMlpWidthRange, 512), Activation::kSilu};
  };
  LayerSpec& spec = model.layers[layer];
  spec.experts = separate_experts(path, model.shape, mlp_of("moe_intermediate_size"),
                                  {.renormalize = renormalize});
  spec.mlp = gated_mlp(path / "shared_expert", model.shape.hidden,
                       mlp_of("shared_expert_intermediate_size"));
  spec.mlp->weight = (path / "shared_expert_gate").projection(1, model.shape.hidden, false);
}

}  // namespace

ModelSpec qwen3_next(const HfConfig& config) {
  ModelSpec model = hybrid_layout(
      config,
      {.vocabulary = 151'936, .layers = 48, .hidden = 2048, .mlp_width = 5632, .kv_heads = 2},
      true);
  for (const int layer : qwen_sparse_layers(config, model.shape.layers)) {
    model.shape.experts = read_experts_shape(config, "num_experts", "num_local_experts", 512, 10);
    add_experts_to(layer, config, config.get_bool("norm_topk_prob", true), model);
  }
  return model;
}

ModelSpec qwen3_5(const HfConfig& config) {
  return hybrid_layout(config, {.vocabulary = 248'320, .mlp_width = 12'288, .kv_heads = 4}, false);
}

ModelSpec qwen3_5_moe(const HfConfig& config) {
  ModelSpec model = hybrid_layout(
      config,
      {.vocabulary = 248'320, .layers = 40, .hidden = 2048, .mlp_width = 512, .kv_heads = 2},
      false);
  model.shape.experts = read_experts_shape(config, "num_experts", "num_local_experts", 256, 8);
  for (int layer = 0; layer < model.shape.layers; ++layer)
    add_experts_to(layer, config, true, model);
  return model;
}

}  // namespace warploom
