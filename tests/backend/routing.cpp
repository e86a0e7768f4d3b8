#include "backend/routing.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <functional>
#include <limits>
#include <numeric>

#include "backend/rig.h"

namespace warploom {
namespace {

class Decision {
 public:
  Decision(const RoutingRule& rule, std::span<const float> logits) {
    std::vector<double> scores;
    for (const double logit : logits) {
      const bool sigmoid = rule.routing.scoring == Routing::Scoring::kSigmoid;
      scores.push_back(sigmoid ? 1 / (1 + std::exp(-logit)) : std::exp(logit));
    }
    if (rule.routing.scoring == Routing::Scoring::kSoftmax) {
      const double total = std::reduce(scores.begin(), scores.end());
      for (double& score : scores) score /= total;
    }
    std::vector<double> keys = scores;
    for (size_t i = 0; i < keys.size(); ++i) {
      if (!rule.selection_bias.empty()) keys[i] += rule.selection_bias[i];
      if (std::isnan(keys[i])) keys[i] = -std::numeric_limits<double>::infinity();
    }

    double total = 0;
    for (const int expert : best(eligible(rule.routing.groups, keys), rule.shape.top_k, keys)) {
      choices.push_back({expert, scores[expert] * rule.routing.scale});
      total += scores[expert];
    }
    if (!rule.routing.renormalize) return;
    for (Choice& choice : choices) choice.weight /= total + 1e-20;
  }

  std::vector<Choice> choices;
  bool is_close = false;

 private:
  // `candidates` ascend, so a stable sort gives ties to the lower.
  std::vector<int> best(std::vector<int> candidates, int count, const std::vector<double>& keys) {
    std::ranges::stable_sort(candidates, std::greater{}, [&](int i) { return keys[i]; });
    for (const int winner : std::span(candidates).first(count)) {
      for (const int loser : std::span(candidates).subspan(count)) {
        const double lead = keys[winner] - keys[loser];
        is_close = is_close || (lead > 0 && lead < 0x1p-15 * std::abs(keys[winner]));
      }
    }
    candidates.resize(count);
    return candidates;
  }

  std::vector<int> eligible(const ExpertGroups& rule, const std::vector<double>& keys) {
    const int size = static_cast<int>(keys.size()) / rule.groups;
    std::vector<int> groups;
    std::vector<double> group_keys;
    for (auto first = keys.begin(); first != keys.end(); first += size) {
      std::vector<double> own(first, first + size);
      std::ranges::sort(own, std::greater{});
      groups.push_back(static_cast<int>(groups.size()));
      group_keys.push_back(rule.by_two_best ? own[0] + own[1] : own[0]);
    }
    std::vector<int> experts;
    for (const int group : best(groups, rule.kept_groups, group_keys)) {
      for (int i = 0; i < size; ++i) experts.push_back(group * size + i);
    }
    std::ranges::sort(experts);
    return experts;
  }
};

}  // namespace

std::vector<Choice> RoutingRule::choose(std::span<const float> logits) const {
  return Decision(*this, logits).choices;
}

std::vector<float> RoutingRule::draw_logits(int rows,
                                            const std::vector<std::pair<int, float>>& fixed) const {
  std::vector<float> logits;
  for (uint64_t seed = 1000; std::ssize(logits) < int64_t{rows} * shape.experts; ++seed) {
    std::vector<float> row = BackendTest::noise(shape.experts, seed);
    for (const auto& [expert, logit] : fixed) row[expert] = logit;
    if (!Decision(*this, row).is_close) logits.insert(logits.end(), row.begin(), row.end());
  }
  return logits;
}

std::string describe_row(int row, const std::vector<Choice>& choices) {
  std::string experts;
  for (const Choice& choice : choices) {
    experts += fmt::format("{}{}", experts.empty() ? "" : ", ", choice.expert);
  }
  return fmt::format("row {} (experts {})", row, experts);
}

}  // namespace warploom
