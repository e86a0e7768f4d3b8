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

// A factor for each wave, from one list or the other. As in vLLM, the longest sequence that the
// engine admits chooses: transformers asks the longest of each batch.
struct LongScaling {
  std::vector<double> short_factors;
  std::vector<double> long_factors;
  int original_positions;

  bool operator==(const LongScaling&) const = default;
};

// Only the first `share` of the waves turn.
struct ProportionalScaling {
  double share;
  double factor;

  bool operator==(const ProportionalScaling&) const = default;
};

struct RopeSpec {
  double theta = 0;
  std::variant<NoScaling, LinearScaling, Llama3Scaling, YarnScaling, LongScaling,
               ProportionalScaling>
      scaling;
  float amplitude = 1;  // Multiplies cos and sin.
  double share = 1;     // Of a head that is turned.

  int width(int head_dim) const { return static_cast<int>(head_dim * share); }
  bool operator==(const RopeSpec&) const = default;
};

// width / 2 of them. Each step is rounded to FP32 where transformers rounds it, since a position
// of 100,000 turns the last bit of a frequency into a visible angle.
std::vector<float> rope_frequencies(const RopeSpec& rope, int width, int context_tokens);

}  // namespace warploom
