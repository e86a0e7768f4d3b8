#include "models/settings.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <string>
#include <vector>

#include "base/error.h"

namespace warploom {
namespace {

constexpr Range<double> kThetaRange{2, 1e15};
constexpr Range<double> kFactorRange{1e-3, 1e6};
constexpr Range<double> kRateRange{0, 100};
constexpr Range<int> kCountRange{0, std::numeric_limits<int>::max()};

void require_full_rotary(const HfConfig& config) {
  if (config.get_number("partial_rotary_factor", {0, 1}, 1) != 1) {
    config.refuse("partial_rotary_factor", "only 1 is supported, so choose another model");
  }
}

// Model cards tell users to add `rope_scaling` by hand, so it wins. The base stays the model's.
std::optional<HfConfig> scaling_section(const HfConfig& config) {
  std::optional<HfConfig> legacy = config.section("rope_scaling");
  return legacy ? legacy : config.section("rope_parameters");
}

const char* type_key_of(const HfConfig& rope) {
  return rope.has("type") && !rope.has("rope_type") ? "type" : "rope_type";
}

// A factor without a type was meant to do something.
std::string read_rope_type(const HfConfig& rope) {
  return rope.get_string(type_key_of(rope), rope.has("factor") ? "" : "default");
}

int read_original_positions(const HfConfig& config, const HfConfig& rope, int max_positions) {
  constexpr const char* kKey = "original_max_position_embeddings";
  return (config.has(kKey) ? config : rope).get_int(kKey, kPositionsRange, max_positions);
}

Llama3Scaling read_llama3(const HfConfig& rope, int original_positions) {
  const Llama3Scaling scaling{
      rope.get_number("factor", kFactorRange), rope.get_number("low_freq_factor", kFactorRange),
      rope.get_number("high_freq_factor", kFactorRange), original_positions};
  if (scaling.high_freq_factor <= scaling.low_freq_factor) {
    rope.refuse("high_freq_factor", "set it above low_freq_factor");
  }
  return scaling;
}

YarnScaling read_yarn(const HfConfig& rope, int original_positions, int max_positions) {
  const double stretch = static_cast<double>(max_positions) / original_positions;
  return {rope.get_number("factor", kFactorRange, stretch),
          rope.get_number("beta_fast", kFactorRange, 32),
          rope.get_number("beta_slow", kFactorRange, 1), rope.get_bool("truncate", true),
          original_positions};
}

double read_yarn_amplitude(const HfConfig& rope, double factor) {
  const auto growth = [&](double rate) { return yarn_growth(factor, rate); };
  const double rate = rope.get_number("mscale", kRateRange, 0);
  const double all_rate = rope.get_number("mscale_all_dim", kRateRange, 0);
  const double implied = rate > 0 && all_rate > 0 ? growth(rate) / growth(all_rate) : growth(1);
  return rope.get_number("attention_factor", {1e-3, 100}, implied);
}

// Which layers slide.
std::vector<bool> read_layer_types(const HfConfig& config, int layers,
                                   const WindowDefaults& defaults) {
  std::vector<bool> slides(layers);
  const std::vector<std::string> types = config.get_strings("layer_types");
  if (config.has("layer_types") && types.size() != slides.size()) {
    config.refuse("layer_types", fmt::format("give one entry for each of the {} layers", layers));
  }
  for (int i = 0; i < layers; ++i) {
    const int past_first = i - defaults.first_layer;
    const bool by_default = past_first >= 0 && past_first % defaults.period == 0;
    slides[i] = types.empty() ? by_default : types[i] == "sliding_attention";
    if (!types.empty() && !slides[i] && types[i] != "full_attention") {
      config.refuse("layer_types",
                    fmt::format("entry {} must be full_attention or sliding_attention", i));
    }
  }
  return slides;
}

}  // namespace

float read_epsilon(const HfConfig& config, std::string_view key, double fallback) {
  return static_cast<float>(config.get_number(key, {0, 1}, fallback));
}

Activation read_activation(const HfConfig& config, std::string_view key, const char* fallback) {
  const std::string name = config.get_string(key, fallback);
  if (name == "silu" || name == "swish") return Activation::kSilu;
  if (name == "gelu_new" || name == "gelu_pytorch_tanh" || name == "gelu_fast") {
    return Activation::kGeluTanh;
  }
  config.refuse(key,
                "only silu, swish, gelu_new, gelu_pytorch_tanh and gelu_fast are supported, so "
                "choose another model");
}

RopeSpec read_rope(const HfConfig& config, const RopeSpec& fallback, ModelShape& shape) {
  require_full_rotary(config);
  config.require("rope_interleaved", false);
  RopeSpec spec{.theta = config.get_number("rope_theta", kThetaRange, fallback.theta)};

  if (const std::optional<HfConfig> current = config.section("rope_parameters")) {
    for (const char* key : {"full_attention", "sliding_attention"}) {
      if (!current->has(key)) continue;
      current->refuse(key, "RoPE by layer type is not supported, so choose another model");
    }
    spec.theta = current->get_number("rope_theta", kThetaRange, spec.theta);
  }
  const std::optional<HfConfig> rope = scaling_section(config);
  if (!rope) return {spec.theta, fallback.scaling, fallback.amplitude};

  require_full_rotary(*rope);
  spec.theta = rope->get_number("rope_theta", kThetaRange, spec.theta);
  const std::string type = read_rope_type(*rope);
  const int original = read_original_positions(config, *rope, shape.max_positions);
  if (type == "linear") {
    spec.scaling = LinearScaling{rope->get_number("factor", kFactorRange)};
  } else if (type == "llama3") {
    spec.scaling = read_llama3(*rope, original);
  } else if (type == "yarn") {
    const YarnScaling yarn = read_yarn(*rope, original, shape.max_positions);
    spec.scaling = yarn;
    spec.amplitude = static_cast<float>(read_yarn_amplitude(*rope, yarn.factor));
    shape.max_positions = static_cast<int>(
        std::clamp<double>(original * yarn.factor, shape.max_positions, kPositionsRange.max));
  } else if (type != "default") {
    rope->refuse(type_key_of(*rope),
                 "only default, linear, llama3 and yarn are supported, so choose another model");
  }
  return spec;
}

double yarn_growth(double factor, double rate) {
  return factor <= 1 ? 1 : 0.1 * rate * std::log(factor) + 1;
}

double read_score_gain(const HfConfig& config) {
  const std::optional<HfConfig> rope = scaling_section(config);
  if (!rope || !rope->has("mscale_all_dim") || read_rope_type(*rope) == "default") return 1;
  const double growth = yarn_growth(rope->get_number("factor", kFactorRange),
                                    rope->get_number("mscale_all_dim", kRateRange));
  return growth * growth;
}

void apply_sliding_window(const HfConfig& config, const WindowDefaults& defaults,
                          ModelSpec& model) {
  const std::vector<bool> slides = read_layer_types(config, model.shape.layers, defaults);
  if (config.is_null("sliding_window")) return;
  const int window = config.get_int("sliding_window", {1, kCountRange.max}, defaults.size);
  if (window >= model.shape.max_positions) return;  // It would never hide a key.
  for (size_t i = 0; i < slides.size(); ++i) {
    if (slides[i]) std::get<AttentionSpec>(model.layers[i].attention).window = window;
  }
}

void apply_qwen_sliding_window(const HfConfig& config, ModelSpec& model) {
  const int layers = model.shape.layers;
  if (config.get_bool("use_sliding_window", false)) {
    apply_sliding_window(config, {config.get_int("max_window_layers", kCountRange, 28)}, model);
  } else if (read_layer_types(config, layers, {layers}) != std::vector<bool>(layers)) {
    config.refuse("use_sliding_window", "set it to true, since layer_types has sliding layers");
  }
}

}  // namespace warploom
