// RoPE in config.json, in its old and new spellings.
#pragma once

#include "checkpoint/hf_config.h"
#include "layers/model_spec.h"

namespace warploom {

// Which keys a family reads.
struct RopeKeys {
  enum class Layers : uint8_t { kAll, kFull, kSliding };
  Layers layers = Layers::kAll;
  bool partial = false;    // `partial_rotary_factor`
  bool long_rope = false;  // Also under Phi-3's older names.
};

// `fallback` is what absent keys mean. Also raises `shape.max_positions` to the context that YaRN
// reaches.
RopeSpec read_rope(const HfConfig& config, const RopeSpec& fallback, const RopeKeys& keys,
                   ModelShape& shape);
// For a family with either switch of RopeKeys, once its heads are known.
void check_rotary_width(const HfConfig& config, const ModelSpec& model);
// How much YaRN enlarges queries and keys, at one of its `mscale` rates.
double yarn_growth(double factor, double rate);
// What `mscale_all_dim` multiplies the scores by, in the families that take it so.
double read_score_gain(const HfConfig& config);

}  // namespace warploom
