// experts.h in float64, as the reference for both back ends.
#pragma once

#include <span>
#include <string>
#include <utility>
#include <vector>

#include "backend/experts.h"

namespace warploom {

struct Choice {
  int expert;
  double weight;
};

struct RoutingRule {
  ExpertsShape shape;
  Routing routing;  // Without its bias.
  std::vector<float> selection_bias;

  std::vector<Choice> choose(std::span<const float> logits) const;

  // Random logits, [rows, experts], but that `fixed` gives some experts the same one in every row.
  // Keys may tie, but no choice hangs on a difference that FP32 could miss.
  std::vector<float> draw_logits(int rows,
                                 const std::vector<std::pair<int, float>>& fixed = {}) const;
};

// "row 5 (experts 3, 0)"
std::string describe_row(int row, const std::vector<Choice>& choices);

}  // namespace warploom
