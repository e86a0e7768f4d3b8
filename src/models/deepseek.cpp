// DeepSeek-V2 and V3: latent attention, and after a few dense layers, routed experts beside shared
// ones. They differ in their routers.
#include <algorithm>
#include <cmath>
#include <optional>
#include <string>

#include "base/error.h"
#include "models/experts_layout.h"
#include "models/families.h"
#include "models/rope_settings.h"
#include "models/settings.h"

namespace warploom {
namespace {

constexpr float kLatentEpsilon = 1e-6F;  // Of both inner norms, whatever `rms_norm_eps` says.
constexpr Range<int> kLatentRankRange{1, 1 << 12};
constexpr Range<double> kRoutedScaleRange{1e-3, 1e3};

// What a version's absent keys mean, and how it routes.
struct Version {
  LlamaLayout layout;
  int dense_layers = 0;
  int expert_width = 0;
  int shared_experts = 0;
  ExpertsShape experts;
  Routing routing;
  bool selection_bias = false;
};

LatentShape read_latent_shape(const HfConfig& config) {
  const LatentShape latent{.rank = config.get_int("kv_lora_rank", kLatentRankRange, 512),
                           .rotary = config.get_int("qk_rope_head_dim", kHeadDimRange, 64),
                           .plain = config.get_int("qk_nope_head_dim", kHeadDimRange, 128),
                           .value = config.get_int("v_head_dim", kHeadDimRange, 128)};
  if (latent.rotary % 2 != 0) config.refuse("qk_rope_head_dim", "RoPE needs an even size");
  return latent;
}

LatentAttentionSpec attention(const HfConfig& config, const WeightPath& path,
                              const ModelShape& shape, const LatentShape& latent) {
  const bool bias = config.get_bool("attention_bias", false);
  const int heads = shape.query_heads;
  const int query_dim = latent.plain + latent.rotary;
  LatentAttentionSpec spec{
      .query = (path / "q_proj").projection(heads * query_dim, shape.hidden, /*has_bias=*/false),
      .latent = (path / "kv_a_proj_with_mqa").projection(shape.head_dim, shape.hidden, bias),
      .latent_norm = (path / "kv_a_layernorm").rms_norm(latent.rank, kLatentEpsilon),
      .expansion = (path / "kv_b_proj").matrix(heads * (latent.plain + latent.value), latent.rank),
      .output = (path / "o_proj").projection(shape.hidden, heads * latent.value, bias),
      .scale = static_cast<float>(read_score_gain(config) / std::sqrt(query_dim)),
  };
  if (config.is_null("q_lora_rank")) return spec;
  const int rank = config.get_int("q_lora_rank", kHiddenRange, 1536);
  spec.query = (path / "q_a_proj").projection(rank, shape.hidden, bias);
  spec.query_expansion = {
      (path / "q_a_layernorm").rms_norm(rank, kLatentEpsilon),
      (path / "q_b_proj").projection(heads * query_dim, rank, /*has_bias=*/false)};
  return spec;
}

ExpertGroups read_groups(const HfConfig& config, const ExpertsShape& shape,
                         const ExpertGroups& fallback) {
  const int groups = config.get_int("n_group", {1, kMaxExpertGroups}, fallback.groups);
  const int kept = config.get_int("topk_group", {1, groups}, fallback.kept_groups);
  if (kept == groups) return {};
  const int size = shape.experts / groups;
  const int least = fallback.by_two_best ? 2 : 1;
  if (shape.experts % groups != 0 || size < least) {
    config.refuse("n_group", fmt::format("it must divide the {} experts into groups of {} or more",
                                         shape.experts, least));
  }
  if (kept * size < shape.top_k) {
    config.refuse("topk_group", fmt::format("raise it so that groups of {} hold the {} experts "
                                            "that num_experts_per_tok asks for",
                                            size, shape.top_k));
  }
  return {groups, kept, fallback.by_two_best};
}

void require_string(const HfConfig& config, const char* key, const char* supported) {
  if (config.get_string(key, supported) == supported) return;
  config.refuse(key, fmt::format("only {} is supported in this model_type, so choose another model",
                                 supported));
}

// On when absent, but off when null.
bool read_switch(const HfConfig& config, const char* key) {
  return config.get_bool(key, !config.is_null(key));
}

ModelSpec deepseek(const HfConfig& config, const Version& version, int extra_layers = 0) {
  ModelSpec model = llama_frame(config, version.layout);
  ModelShape& shape = model.shape;
  for (int i = 0; i < extra_layers; ++i) {
    model.layers.push_back(layer_norms(shape.layers++, shape.hidden, model.final_norm.epsilon));
  }
  const LatentShape latent = read_latent_shape(config);
  shape.latent = latent;
  shape.kv_heads = 1;
  shape.head_dim = latent.rank + latent.rotary;

  const Activation activation = read_activation(config, "hidden_act", "silu");
  const bool bias = version.layout.mlp_bias;
  const int width = config.get_int("moe_intermediate_size", kMlpWidthRange, version.expert_width);
  const int shared = config.is_null("n_shared_experts")
                         ? 0
                         : config.get_int("n_shared_experts", {0, kMlpWidthRange.max / width},
                                          version.shared_experts);
  const int dense_layers =
      config.get_int("first_k_dense_replace", {0, kLayersRange.max}, version.dense_layers);
  const int period = config.get_int("moe_layer_freq", kLayersRange, 1);

  for (int i = 0; i < shape.layers; ++i) {
    LayerSpec& layer = model.layers[i];
    layer.attention = attention(config, layer_path(i) / "self_attn", shape, latent);
    const WeightPath path = layer_path(i) / "mlp";
    if (i < dense_layers || i % period != 0) {
      layer.mlp = gated_mlp(path, shape.hidden, {shape.mlp_width, activation, bias});
      continue;
    }
    shape.experts = version.experts;
    ExpertsSpec& experts =
        layer.experts.emplace(separate_experts(path, shape, {width, activation}, version.routing));
    if (version.selection_bias) {
      experts.selection_bias =
          (path / "gate.e_score_correction_bias").floats(shape.experts.experts);
    }
    if (shared == 0) continue;
    layer.mlp =
        gated_mlp(path / "shared_experts", shape.hidden, {shared * width, activation, bias});
  }
  return model;
}

Version third_version(const HfConfig& config) {
  require_string(config, "scoring_func", "sigmoid");
  require_string(config, "topk_method", "noaux_tc");
  if (!read_switch(config, "rope_interleave")) {
    config.refuse("rope_interleave", "only true is supported, so choose another model");
  }
  const ExpertsShape experts =
      read_experts_shape(config, "n_routed_experts", "num_local_experts", 256, 8);
  const Routing routing{
      .scoring = Routing::Scoring::kSigmoid,
      .renormalize = read_switch(config, "norm_topk_prob"),
      .scale =
          static_cast<float>(config.get_number("routed_scaling_factor", kRoutedScaleRange, 2.5)),
      .groups = read_groups(config, experts, {.groups = 8, .kept_groups = 4, .by_two_best = true})};
  return {.layout = {.vocabulary = 129'280,
                     .max_positions = 4096,
                     .layers = 61,
                     .hidden = 7168,
                     .mlp_width = 18'432,
                     .query_heads = 128},
          .dense_layers = 3,
          .expert_width = 2048,
          .shared_experts = 1,
          .experts = experts,
          .routing = routing,
          .selection_bias = true};
}

}  // namespace

ModelSpec deepseek_v2(const HfConfig& config) {
  require_string(config, "scoring_func", "softmax");
  const ExpertsShape experts =
      read_experts_shape(config, "n_routed_experts", "num_experts", 64, std::nullopt);
  // As in DeepSeek's own code, weights are renormalized or scaled. transformers only scales.
  Routing routing{.renormalize = config.get_bool("norm_topk_prob", false) && experts.top_k > 1};
  const double scale = config.get_number("routed_scaling_factor", kRoutedScaleRange, 1);
  if (!routing.renormalize) routing.scale = static_cast<float>(scale);

  const std::string method = config.get_string("topk_method", "greedy");
  if (method == "group_limited_greedy") {
    routing.groups = read_groups(config, experts, {});
  } else if (method != "greedy") {
    config.refuse("topk_method",
                  "only greedy and group_limited_greedy are supported in this model_type, so "
                  "choose another model");
  }
  return deepseek(config, {.layout = {.vocabulary = 102'400,
                                      .max_positions = 2048,
                                      .mlp_width = 11'008,
                                      .mlp_bias = config.get_bool("mlp_bias", false)},
                           .expert_width = 1407,
                           .shared_experts = 2,
                           .experts = experts,
                           .routing = routing});
}

ModelSpec deepseek_v3(const HfConfig& config) {
  ModelSpec model = deepseek(config, third_version(config));

  // Draft layers follow the others. A count of 0 may only mean that the one stored is not to run.
  const char* key = config.has("num_mtp_layers") ? "num_mtp_layers" : "num_nextn_predict_layers";
  const int drafts = std::max(config.get_int(key, {0, kLayersRange.max}, 1), 1);
  for (int i = 0; i < drafts; ++i) {
    model.naming.ignored_prefixes.push_back(layer_path(model.shape.layers + i).name() + ".");
  }
  return model;
}

// The first of the draft layers serves at every depth.
ModelSpec deepseek_mtp(const HfConfig& config) {
  ModelSpec model = deepseek(config, third_version(config), 1);
  ModelShape& shape = model.shape;
  const WeightPath path = layer_path(shape.layers - 1);
  const float epsilon = model.final_norm.epsilon;
  model.layers.erase(model.layers.begin(), model.layers.end() - 1);
  shape.layers = 1;
  model.final_norm = (path / "shared_head" / "norm").rms_norm(shape.hidden, epsilon);
  model.draft_head = {.token_norm = (path / "enorm").rms_norm(shape.hidden, epsilon),
                      .feature_norm = (path / "hnorm").rms_norm(shape.hidden, epsilon),
                      .join = (path / "eh_proj").projection(shape.hidden, 2 * shape.hidden, false),
                      .borrows_embedding = true,
                      .borrows_head = true};
  return model;
}

}  // namespace warploom
