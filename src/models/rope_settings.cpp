#include "models/rope_settings.h"

#include <algorithm>
#include <cmath>
#include <string>

#include "base/error.h"
#include "models/settings.h"

namespace warploom {
namespace {

constexpr Range<double> kThetaRange{2, 1e15};
constexpr Range<double> kFactorRange{1e-3, 1e6};
constexpr Range<double> kRateRange{0, 100};
constexpr const char* kShareKey = "partial_rotary_factor";

double read_share(const HfConfig& config, const RopeKeys& keys, double fallback) {
  const double share = config.get_number(kShareKey, {0, 1}, fallback);
  if (keys.partial || share == 1) return share;
  config.refuse(kShareKey, "only 1 is supported, so choose another model");
}

// `rope_parameters`, or its part for these layers.
std::optional<HfConfig> current_section(const HfConfig& config, RopeKeys::Layers layers) {
  std::optional<HfConfig> current = config.section("rope_parameters");
  if (!current) return current;
  if (layers != RopeKeys::Layers::kAll) {
    return current->section(layers == RopeKeys::Layers::kFull ? "full_attention"
                                                              : "sliding_attention");
  }
  for (const char* key : {"full_attention", "sliding_attention"}) {
    if (!current->has(key)) continue;
    current->refuse(key, "RoPE by layer type is not supported, so choose another model");
  }
  return current;
}

// Model cards tell users to add `rope_scaling` by hand, so it wins. The base stays the model's.
std::optional<HfConfig> scaling_section(const HfConfig& config, RopeKeys::Layers layers) {
  std::optional<HfConfig> legacy = config.section("rope_scaling");
  return legacy && layers != RopeKeys::Layers::kSliding ? legacy : current_section(config, layers);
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

void read_long(const HfConfig& rope, int original_positions, int max_positions, RopeSpec& spec) {
  spec.scaling = LongScaling{rope.get_numbers("short_factor", kFactorRange),
                             rope.get_numbers("long_factor", kFactorRange), original_positions};
  const double stretch = static_cast<double>(max_positions) / original_positions;
  const double factor = std::max(rope.get_number("factor", kFactorRange, stretch), 1.0);
  const double implied =
      std::sqrt(1 + std::log(factor) / std::log(std::max(original_positions, 2)));
  spec.amplitude = static_cast<float>(rope.get_number("attention_factor", {1e-3, 100}, implied));
}

}  // namespace

RopeSpec read_rope(const HfConfig& config, const RopeSpec& fallback, const RopeKeys& keys,
                   ModelShape& shape) {
  config.require("rope_interleaved", false);
  const bool slides = keys.layers == RopeKeys::Layers::kSliding;
  RopeSpec spec{.theta = config.get_number(slides ? "rope_local_base_freq" : "rope_theta",
                                           kThetaRange, fallback.theta),
                .share = read_share(config, keys, fallback.share)};
  if (const std::optional<HfConfig> current = current_section(config, keys.layers)) {
    spec.theta = current->get_number("rope_theta", kThetaRange, spec.theta);
    if (keys.partial) spec.share = read_share(*current, keys, spec.share);
  }
  const std::optional<HfConfig> rope = scaling_section(config, keys.layers);
  if (!rope) return {spec.theta, fallback.scaling, fallback.amplitude, spec.share};

  spec.theta = rope->get_number("rope_theta", kThetaRange, spec.theta);
  const std::string type = read_rope_type(*rope);
  if (type == "proportional" && keys.layers != RopeKeys::Layers::kAll) {
    spec.scaling = ProportionalScaling{rope->get_number(kShareKey, {0, 1}, 1),
                                       rope->get_number("factor", kFactorRange, 1)};
    return spec;
  }
  spec.share = read_share(*rope, keys, spec.share);
  const int original = read_original_positions(config, *rope, shape.max_positions);
  if (keys.long_rope && (type == "longrope" || type == "su" || type == "yarn")) {
    read_long(*rope, original, shape.max_positions, spec);
  } else if (type == "linear") {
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

void check_rotary_width(const HfConfig& config, const ModelSpec& model) {
  const int width = model.rotary_width(false);
  if (width == 0 || width % 2 != 0) {
    config.refuse(kShareKey, fmt::format("RoPE needs an even part of a head, not {}", width));
  }
  const auto* scaling = std::get_if<LongScaling>(&model.rope_of(false).scaling);
  if (scaling == nullptr) return;
  for (const auto& [key, factors] : {std::pair{"short_factor", &scaling->short_factors},
                                     std::pair{"long_factor", &scaling->long_factors}}) {
    if (std::ssize(*factors) == width / 2) continue;
    scaling_section(config, RopeKeys::Layers::kAll)
        .value()
        .refuse(key, fmt::format("give {} numbers", width / 2));
  }
}

double yarn_growth(double factor, double rate) {
  return factor <= 1 ? 1 : 0.1 * rate * std::log(factor) + 1;
}

double read_score_gain(const HfConfig& config) {
  const std::optional<HfConfig> rope = scaling_section(config, RopeKeys::Layers::kAll);
  if (!rope || !rope->has("mscale_all_dim") || read_rope_type(*rope) == "default") return 1;
  const double growth = yarn_growth(rope->get_number("factor", kFactorRange),
                                    rope->get_number("mscale_all_dim", kRateRange));
  return growth * growth;
}

}  // namespace warploom
