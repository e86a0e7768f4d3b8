// gpt-oss: attention with sinks, a window in every other layer, and experts with biases and a
// clamped activation, which are stored stacked.
#include <string>

#include "base/error.h"
#include "models/experts_layout.h"
#include "models/families.h"
#include "models/rope_settings.h"
#include "models/settings.h"

namespace warploom {
namespace {

ProjectionSpec stacked(const WeightPath& path, int outputs, int inputs, const TensorPart& part) {
  return {{path.name(), TensorSpec::Kind::kTransposed, outputs, inputs, part},
          TensorSpec{path.name() + "_bias", TensorSpec::Kind::kBias, 1, outputs, part}};
}

ExpertsSpec stacked_experts(const WeightPath& path, const ModelShape& shape) {
  const int count = shape.experts.experts;
  // A softmax over the chosen logits is one over all of them, renormalized.
  ExpertsSpec spec{.router = (path / "router").projection(count, shape.hidden, /*has_bias=*/true),
                   .routing = {.renormalize = true}};
  const WeightPath gate_up = path / "experts.gate_up_proj";
  for (int i = 0; i < count; ++i) {
    spec.mlps.push_back({
        .gate = stacked(gate_up, shape.mlp_width, shape.hidden, {i, count, 0, 2}),
        .up = stacked(gate_up, shape.mlp_width, shape.hidden, {i, count, 1, 2}),
        .down = stacked(path / "experts.down_proj", shape.hidden, shape.mlp_width, {i, count}),
        .activation = Activation::kClampedSwiglu,
    });
  }
  return spec;
}

}  // namespace

ModelSpec gpt_oss(const HfConfig& config) {
  if (config.get_number("swiglu_limit", {0, 1e30}, kSwigluLimit) != kSwigluLimit) {
    config.refuse("swiglu_limit",
                  fmt::format("only {:g} is supported, so choose another model", kSwigluLimit));
  }
  constexpr YarnScaling kYarn{
      .factor = 32, .beta_fast = 32, .beta_slow = 1, .truncate = false, .original_positions = 4096};
  const bool attention_bias = config.get_bool("attention_bias", true);
  ModelSpec model = llama_layout(
      config, {.vocabulary = 201'088,
               .max_positions = 131'072,
               .layers = 36,
               .hidden = 2880,
               .mlp_width = 2880,
               .query_heads = 64,
               .kv_heads = 8,
               .head_dim = config.is_null("head_dim") ? std::nullopt : std::optional(64),
               .epsilon = 1e-5,
               .rope = {150'000, kYarn, static_cast<float>(yarn_growth(kYarn.factor, 1))},
               .qkv_bias = attention_bias,
               .output_bias = attention_bias});
  apply_sliding_window(config, {.period = 2, .size = 128}, model);

  ModelShape& shape = model.shape;
  const int top_k = config.get_int("experts_per_token", {1, kMaxTopK}, 4);  // OpenAI's spelling.
  shape.experts = read_experts_shape(config, "num_local_experts", "num_experts", 128, top_k);
  for (int i = 0; i < shape.layers; ++i) {
    LayerSpec& layer = model.layers[i];
    std::get<AttentionSpec>(layer.attention).sinks =
        (layer_path(i) / "self_attn.sinks").floats(shape.query_heads);
    layer.mlp.reset();
    layer.experts = stacked_experts(layer_path(i) / "mlp", shape);
  }
  return model;
}

}  // namespace warploom
