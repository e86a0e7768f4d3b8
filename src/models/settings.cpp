#include "models/settings.h"

#include <limits>
#include <string>
#include <vector>

#include "base/error.h"

namespace warploom {
namespace {

constexpr Range<int> kCountRange{0, std::numeric_limits<int>::max()};

constexpr std::string_view kSliding = "sliding_attention";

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

std::vector<bool> read_layer_types(const HfConfig& config, int layers, std::string_view type,
                                   const WindowDefaults& defaults) {
  std::vector<bool> has_type(layers);
  const std::vector<std::string> types = config.get_strings("layer_types");
  if (config.has("layer_types") && types.size() != has_type.size()) {
    config.refuse("layer_types", fmt::format("give one entry for each of the {} layers", layers));
  }
  for (int i = 0; i < layers; ++i) {
    const int past_first = i - defaults.first_layer;
    const bool in_pattern = past_first >= 0 && past_first % defaults.period == 0;
    has_type[i] = types.empty() ? in_pattern != defaults.inverted : types[i] == type;
    if (!types.empty() && !has_type[i] && types[i] != "full_attention") {
      config.refuse("layer_types", fmt::format("entry {} must be full_attention or {}", i, type));
    }
  }
  return has_type;
}

void apply_sliding_window(const HfConfig& config, const WindowDefaults& defaults,
                          ModelSpec& model) {
  const std::vector<bool> slides = read_layer_types(config, model.shape.layers, kSliding, defaults);
  for (size_t i = 0; i < slides.size(); ++i) {
    std::get<AttentionSpec>(model.layers[i].attention).slides = slides[i];
  }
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
  } else if (read_layer_types(config, layers, kSliding, {layers}) != std::vector<bool>(layers)) {
    config.refuse("use_sliding_window", "set it to true, since layer_types has sliding layers");
  }
}

}  // namespace warploom
