// What routing to experts means.
//
// For each token, in FP32:
//   1. score = softmax or sigmoid of the router's logits
//   2. key = score + selection bias
//   3. with groups, only the experts of the best `kept_groups` may be chosen
//   4. the `top_k` largest keys are chosen, in descending order
//   5. weight = score, over the sum of the chosen scores if they are renormalized, times `scale`
//      and the expert's own scale
//
// Ties go to the lower index. NaN counts as the lowest key, so a token always has `top_k` distinct
// experts. No token is dropped, however many choose one expert.
#pragma once

#include <cstdint>

namespace warploom {

inline constexpr int kMaxExperts = 512;
inline constexpr int kMaxTopK = 32;
inline constexpr int kMaxExpertGroups = 32;
inline constexpr float kRenormalizeFloor = 1e-20F;  // Added to the sum, as sigmoids may all be 0.

// The same in every layer that has experts. Zeros for a dense model.
struct ExpertsShape {
  int experts = 0;
  int top_k = 0;

  bool operator==(const ExpertsShape&) const = default;
};

// Runs of neighbouring experts, of equal size. The kept ones hold at least `top_k`.
struct ExpertGroups {
  int groups = 1;
  int kept_groups = 1;
  bool by_two_best = false;  // A group is ranked by the sum of its two best keys, not by its best.

  bool operator==(const ExpertGroups&) const = default;
};

struct Routing {
  enum class Scoring : uint8_t { kSoftmax, kSigmoid };
  Scoring scoring = Scoring::kSoftmax;
  bool renormalize = false;
  float scale = 1;
  ExpertGroups groups;
  const float* selection_bias = nullptr;  // [experts], from pack_floats, or null.
  const float* expert_scales = nullptr;   // Likewise.

  bool operator==(const Routing&) const = default;
};

// Since start-up, over all layers.
struct ExpertLoad {
  int64_t routings = 0;  // Of at least one row.
  int64_t touched = 0;   // The experts that got a row, summed over those routings.
};

}  // namespace warploom
