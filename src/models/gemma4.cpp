// Gemma 4: global layers have wider heads than those that slide. The small models' last layers
// share earlier ones' keys, and each layer has an input of its own; another size has experts.
#include <cmath>
#include <cstdlib>

#include "base/error.h"
#include "models/experts_layout.h"
#include "models/families.h"
#include "models/gemma.h"
#include "models/settings.h"

namespace warploom {
namespace {

AttentionSpec& attention_of(ModelSpec& model, int layer) {
  return std::get<AttentionSpec>(model.layers[layer].attention);
}

// `per_layer_config` lists what differs from `usual`. Older configs have two keys for global
// layers.
KvShape read_layer_heads(const HfConfig& config, int layer, bool slides, KvShape usual) {
  if (!config.has("per_layer_config")) {
    if (slides) return usual;
    const bool has_own = config.get_bool("attention_k_eq_v", false);
    return {has_own ? config.get_int("num_global_key_value_heads", kHeadsRange, usual.kv_heads)
                    : usual.kv_heads,
            config.get_int("global_head_dim", kHeadDimRange, 512)};
  }
  const std::optional<HfConfig> layers = config.section("per_layer_config");
  if (!layers) return usual;
  for (const std::string& index : layers->keys()) {
    const std::optional<HfConfig> own = layers->section(index);
    if (!own || std::strtol(index.c_str(), nullptr, 10) != layer) continue;
    for (const std::string& key : own->keys()) {
      if (key == "head_dim" || key == "num_key_value_heads") continue;
      own->refuse(key, "only the heads may differ between layers, so choose another model");
    }
    return {own->get_int("num_key_value_heads", kHeadsRange, usual.kv_heads),
            own->get_int("head_dim", kHeadDimRange, usual.head_dim)};
  }
  return usual;
}

void read_attention(const HfConfig& config, const LlamaLayout& layout, ModelSpec& model) {
  ModelShape& shape = model.shape;
  const KvShape usual = shape.heads(false);
  const bool values_are_keys = config.get_bool("attention_k_eq_v", false);
  std::optional<KvShape> of_kinds[2];
  for (int i = 0; i < shape.layers; ++i) {
    AttentionSpec& attention = attention_of(model, i);
    const bool slides = attention.slides && i + 1 < shape.layers;  // The last never does.
    const KvShape heads = read_layer_heads(config, i, slides, usual);
    std::optional<KvShape>& of_kind = of_kinds[slides ? 1 : 0];
    if (of_kind.value_or(heads) != heads || shape.query_heads % heads.kv_heads != 0 ||
        heads.head_dim % 2 != 0) {
      config.refuse("per_layer_config",
                    "layers of one type need the same heads, of an even size, whose number divides "
                    "num_attention_heads");
    }
    of_kind = heads;
    const int window = slides ? attention.window : 0;
    attention = llama_attention(i, model, heads, layout);
    attention.window = window;
    attention.slides = slides;
    attention.scale = 1;
    attention.norms_values = true;
    if (values_are_keys && !slides) attention.qkv[2] = attention.qkv[1];
  }
  shape.kv_heads = of_kinds[0].value().kv_heads;
  shape.head_dim = of_kinds[0].value().head_dim;
  shape.sliding = of_kinds[1];
}

// Each takes those of the last layer of its type that has its own. Some files hold unused weights.
void share_late_keys(const HfConfig& config, ModelSpec& model) {
  constexpr const char* kKey = "num_kv_shared_layers";
  const int layers = model.shape.layers;
  const int first = layers - config.get_int(kKey, {0, layers - 1}, 0);
  for (int i = first; i < layers; ++i) {
    AttentionSpec& attention = attention_of(model, i);
    for (int earlier = 0; earlier < first; ++earlier) {
      if (attention_of(model, earlier).slides == attention.slides) attention.shares = earlier;
    }
    if (!attention.shares) config.refuse(kKey, "leave a layer of each type its own keys");
    attention.qkv.resize(1);
    attention.key_norm.reset();
    attention.norms_values = false;
    for (const char* name : {"k_proj.", "v_proj.", "k_norm."}) {
      model.naming.ignored_prefixes.push_back((layer_path(i) / "self_attn" / name).name());
    }
    if (!config.get_bool("use_double_wide_mlp", false)) continue;
    std::optional<MlpSpec>& mlp = model.layers[i].mlp;
    mlp = gated_mlp(layer_path(i) / "mlp", model.shape.hidden,
                    {2 * model.shape.mlp_width, mlp.value().activation});
  }
}

void add_layer_inputs(const HfConfig& config, ModelSpec& model) {
  const ModelShape& shape = model.shape;
  const int width = config.get_int("hidden_size_per_layer_input", {0, kHeadDimRange.max}, 256);
  if (width == 0) return;
  const int vocabulary = config.get_int("vocab_size_per_layer_input",
                                        {shape.vocabulary, kVocabularyRange.max}, 262'144);
  const float epsilon = model.final_norm.epsilon;
  const WeightPath root("model");
  // The projection is to be divided by sqrt(hidden), which only the norm's epsilon can tell.
  model.layer_inputs = {
      (root / "embed_tokens_per_layer").matrix(vocabulary, shape.layers * width),
      (root / "per_layer_model_projection").projection(shape.layers * width, shape.hidden, false),
      (root / "per_layer_projection_norm")
          .rms_norm(width, epsilon * static_cast<float>(shape.hidden))};
  for (int i = 0; LayerSpec& layer : model.layers) {
    const WeightPath path = layer_path(i++);
    layer.input = {{.up = (path / "per_layer_input_gate").projection(width, shape.hidden, false),
                    .down = (path / "per_layer_projection").projection(shape.hidden, width, false),
                    .activation = layer.mlp.value().activation},
                   (path / "post_per_layer_input_norm").rms_norm(shape.hidden, epsilon)};
  }
}

void add_experts(const HfConfig& config, ModelSpec& model) {
  ModelShape& shape = model.shape;
  const int count = config.get_int("num_experts", {1, kMaxExperts});
  shape.experts = {count, config.get_int("top_k_experts", {1, std::min(count, kMaxTopK)})};
  const int width = config.get_int("moe_intermediate_size", kMlpWidthRange);
  for (int i = 0; LayerSpec& layer : model.layers) {
    const WeightPath path = layer_path(i++);
    const auto norm = [&](const char* name) {
      return (path / name).rms_norm(shape.hidden, layer.mlp_norm.epsilon);
    };
    ExpertsSpec& experts = layer.experts.emplace(separate_experts(
        path, shape, {width, layer.mlp.value().activation}, {.renormalize = true}));
    experts.router = (path / "router.proj").projection(count, shape.hidden, false);
    experts.scales = {(path / "router.per_expert_scale").name(), TensorSpec::Kind::kScale, 1,
                      count};
    NormSpec of_router = norm("router");
    of_router.weight.name = (path / "router.scale").name();
    of_router.weight.factor = static_cast<float>(1 / std::sqrt(shape.hidden));
    layer.expert_norms = {of_router, norm("pre_feedforward_layernorm_2"),
                          norm("post_feedforward_layernorm_1"),
                          norm("post_feedforward_layernorm_2")};
  }
}

ModelSpec gemma4_layout(const HfConfig& config, int max_positions, int window) {
  if (constexpr const char* kKey = "use_bidirectional_attention";
      config.is_on(kKey) && config.get_string(kKey) != "vision") {
    config.refuse(kKey, "only causal models generate text, so choose another model");
  }
  LlamaLayout layout{.vocabulary = 262'144,
                     .max_positions = max_positions,
                     .layers = 30,
                     .rope = {1e6, ProportionalScaling{0.25, 1}},
                     .rope_keys = {RopeKeys::Layers::kFull},
                     .head_norms = true};
  ModelSpec model = gemma_layout(config, layout);
  apply_sliding_window(config, {.first_layer = 5, .period = 6, .size = window, .inverted = true},
                       model);
  read_attention(config, layout, model);
  share_late_keys(config, model);
  for (int i = 0; LayerSpec& layer : model.layers) {
    layer.scale = {(layer_path(i++) / "layer_scalar").name(), TensorSpec::Kind::kScale, 1, 1};
  }
  return model;
}

}  // namespace

ModelSpec gemma4(const HfConfig& config) {
  ModelSpec model = gemma4_layout(config, 131'072, 512);
  add_layer_inputs(config, model);
  if (config.get_bool("enable_moe_block", false)) add_experts(config, model);
  return model;
}

ModelSpec gemma4_unified(const HfConfig& config) { return gemma4_layout(config, 262'144, 1024); }

}  // namespace warploom
