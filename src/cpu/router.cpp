#include "cpu/router.h"

#include <algorithm>
#include <array>
#include <bitset>
#include <cmath>
#include <limits>
#include <numeric>
#include <span>
#include <utility>

#include "cpu/matrices.h"
#include "cpu/tasks.h"

namespace warploom::cpu {
namespace {

constexpr float kLowestKey = -std::numeric_limits<float>::infinity();

float as_key(float value) { return std::isnan(value) ? kLowestKey : value; }

void score(Routing::Scoring scoring, std::span<const float> logits, float* scores) {
  if (scoring == Routing::Scoring::kSigmoid) {
    for (const float logit : logits) *scores++ = 1 / (1 + std::exp(-logit));
    return;
  }
  const float largest = std::ranges::max(logits);
  float total = 0;
  for (size_t i = 0; i < logits.size(); ++i) {
    scores[i] = std::exp(logits[i] - largest);
    total += scores[i];
  }
  for (size_t i = 0; i < logits.size(); ++i) scores[i] /= total;
}

// Moves the `count` indices that have the largest keys to the front, in descending order.
void sort_best(std::span<int> indices, int count, const float* keys) {
  std::ranges::partial_sort(indices, indices.begin() + count, [keys](int a, int b) {
    return keys[a] > keys[b] || (keys[a] == keys[b] && a < b);
  });
}

float key_of_group(std::span<const float> keys, bool by_two_best) {
  float best = kLowestKey;
  float second = kLowestKey;
  for (const float key : keys) {
    second = std::max(second, std::min(best, key));
    best = std::max(best, key);
  }
  return by_two_best && keys.size() > 1 ? as_key(best + second) : best;
}

// Lists the experts of the kept groups at the front of `experts`.
std::span<int> eligible(const ExpertGroups& rule, std::span<const float> keys,
                        std::span<int> experts) {
  const size_t size = keys.size() / rule.groups;
  std::array<int, kMaxExpertGroups> groups;
  std::iota(groups.begin(), groups.end(), 0);
  if (rule.kept_groups < rule.groups) {
    std::array<float, kMaxExpertGroups> group_keys;
    for (int i = 0; i < rule.groups; ++i) {
      group_keys[i] = key_of_group(keys.subspan(i * size, size), rule.by_two_best);
    }
    sort_best(std::span(groups).first(rule.groups), rule.kept_groups, group_keys.data());
  }
  for (int i = 0; i < rule.kept_groups; ++i) {
    const std::span<int> members = experts.subspan(i * size, size);
    std::iota(members.begin(), members.end(), static_cast<int>(groups[i] * size));
  }
  return experts.first(rule.kept_groups * size);
}

}  // namespace

Router::Router(ExpertsShape shape, const Kernels& kernels, ThreadPool& pool)
    : shape_(shape), kernels_(kernels), pool_(pool) {}

void Router::choose(const Routing& routing, const float* logits, Choice* choices) const {
  const size_t experts = shape_.experts;
  std::array<float, kMaxExperts> scores;
  score(routing.scoring, {logits, experts}, scores.data());

  std::array<float, kMaxExperts> keys;
  for (size_t i = 0; i < experts; ++i) {
    keys[i] =
        as_key(scores[i] + (routing.selection_bias != nullptr ? routing.selection_bias[i] : 0));
  }
  std::array<int, kMaxExperts> best;
  sort_best(eligible(routing.groups, {keys.data(), experts}, best), shape_.top_k, keys.data());

  float total = 0;
  for (int i = 0; i < shape_.top_k; ++i) total += scores[best[i]];
  const float divisor = routing.renormalize ? total + kRenormalizeFloor : 1;
  for (int i = 0; i < shape_.top_k; ++i) {
    choices[i] = {.expert = best[i], .weight = scores[best[i]] / divisor * routing.scale};
    if (routing.expert_scales != nullptr) choices[i].weight *= routing.expert_scales[best[i]];
  }
}

void Router::route(int rows, Share own, const Routing& routing, const Matrix& logits) {
  const int top_k = shape_.top_k;
  own_ = own;
  choices_.resize(static_cast<size_t>(rows) * top_k);
  for_each_row(pool_, rows, 4,
               [&](int row) { choose(routing, row_floats(logits, row), &choices_[row * top_k]); });
  std::bitset<kMaxExperts> touched;
  for (const Choice& choice : choices_) touched.set(choice.expert);
  load_.touched += static_cast<int64_t>(touched.count());
  if (rows > 0) ++load_.routings;

  // A counting sort: each expert's count of rows becomes its next free row.
  const Share choices = own.times(top_k);
  std::array<int, kMaxExperts> next{};
  for (int i = choices.first; i < choices.end(); ++i) ++next[choices_[i].expert];
  first_rows_.assign(1, 0);
  expert_rows_.clear();
  for (int expert = 0; expert < shape_.experts; ++expert) {
    const int first = first_rows_.back();
    first_rows_.push_back(first + std::exchange(next[expert], first));
    expert_rows_.append(expert, {first, first_rows_.back()});
  }
  sources_.resize(choices.count);
  for (int i = choices.first; i < choices.end(); ++i) {
    choices_[i].routed_row = next[choices_[i].expert]++;
    sources_[choices_[i].routed_row] = i / top_k;
  }
}

void Router::dispatch(const Matrix& in, const Matrix& routed) {
  for_each_row(pool_, expert_rows_.rows(), 4, [&](int row) {
    convert(rows_from(in, sources_[row]).data, in.dtype, rows_from(routed, row).data, routed.dtype,
            routed.cols);
    if (routed.codes.data != nullptr) kernels_.quantize_row(routed, row);
  });
}

void Router::combine(const Matrix& routed, const Matrix& residual) {
  for_each_row(pool_, own_.count, 1, [&](int index) {
    const int row = own_.first + index;
    for (const Choice& choice : std::span(choices_).subspan(row * shape_.top_k, shape_.top_k)) {
      kernels_.add_scaled(row_floats(routed, choice.routed_row), choice.weight, residual.cols,
                          row_floats(residual, row));
    }
  });
}

}  // namespace warploom::cpu
