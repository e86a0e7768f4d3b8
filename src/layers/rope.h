// Rotary position embeddings: each way of scaling their frequencies is a type.
#pragma once

#include <variant>
#include <vector>

namespace warploom {

struct NoScaling {
  bool operator==(const NoScaling&) const = default;
};

struct LinearScaling {
  double factor;

  bool operator==(const LinearScaling&) const = default;
};

// Slows the waves that are long beside the original context, and blends those in between.
struct Llama3Scaling {
  double factor;
  double low_freq_factor;
  double high_freq_factor;
  int original_positions;

  bool operator==(const Llama3Scaling&) const = default;
};

// Likewise, but blends by index, between the waves that turn beta_fast and beta_slow times.
struct YarnScaling {
  double factor;
  double beta_fast;
  double beta_slow;
  bool truncate;
  int original_positions;

  bool operator==(const YarnScaling&) const = default;
};

struct RopeSpec {
  double theta = 0;
  std::variant<NoScaling, LinearScaling, Llama3Scaling, YarnScaling> scaling;
  float amplitude = 1;  // Multiplies cos and sin.

  bool operator==(const RopeSpec&) const = default;
};

// head_dim / 2 of them. Each step is rounded to FP32 where transformers rounds it, since a position
// of 100,000 turns the last bit of a frequency into a visible angle.
std::vector<float> rope_frequencies(const RopeSpec& rope, int head_dim);

}  // namespace warploom
