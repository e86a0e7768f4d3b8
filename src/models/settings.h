// Settings of config.json that several families share, in their old and new spellings.
#pragma once

#include <string_view>
#include <vector>

#include "checkpoint/hf_config.h"
#include "layers/model_spec.h"

namespace warploom {

// Far beyond any real model, and small enough that no size derived from them overflows.
inline constexpr Range<int> kVocabularyRange{1, 1 << 22};
inline constexpr Range<int> kPositionsRange{1, 1 << 24};  // FP32 holds each position exactly.
inline constexpr Range<int> kLayersRange{1, 1 << 10};
inline constexpr Range<int> kHiddenRange{1, 1 << 16};
inline constexpr Range<int> kMlpWidthRange{1, 1 << 18};
inline constexpr Range<int> kHeadsRange{1, 1 << 10};
inline constexpr Range<int> kHeadDimRange{1, 1 << 10};

float read_epsilon(const HfConfig& config, std::string_view key, double fallback);
Activation read_activation(const HfConfig& config, std::string_view key, const char* fallback);

// What a family's absent keys mean: every `period`-th layer from `first_layer` on slides.
struct WindowDefaults {
  int first_layer = 0;
  int period = 1;
  int size = 4096;
  bool inverted = false;  // Then those are the layers that do not.
};

// Which layers have this `type`, by `layer_types` or else the pattern. The others have full
// attention.
std::vector<bool> read_layer_types(const HfConfig& config, int layers, std::string_view type,
                                   const WindowDefaults& defaults);
// Applies `sliding_window` to the layers that `layer_types` marks.
void apply_sliding_window(const HfConfig& config, const WindowDefaults& defaults, ModelSpec& model);
// The same behind Qwen's switch, `use_sliding_window`.
void apply_qwen_sliding_window(const HfConfig& config, ModelSpec& model);

}  // namespace warploom
