#include "cpu/sampler.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <limits>

namespace warploom::cpu {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

constexpr auto kLikelier = [](const auto& a, const auto& b) {
  return a.logit > b.logit || (a.logit == b.logit && a.token < b.token);
};

}  // namespace

Sampler::Sampler(const BackendOptions& options, const Kernels& kernels)
    : kernels_(kernels),
      vocabulary_(options.vocabulary),
      last_tokens_(options.limits.slots),
      counts_(sizeof(TokenCount) * options.limits.slots * vocabulary_, HostMemory::Pages::kSmall),
      scratch_(options.threads) {}

std::span<TokenCount> Sampler::counts(int slot) const {
  const auto size = static_cast<size_t>(vocabulary_);
  return {reinterpret_cast<TokenCount*>(counts_.data()) + slot * size, size};
}

void Sampler::reset_slots(const Step& step) {
  for (const SlotReset& reset : step.resets) {
    const std::span<TokenCount> slot = counts(reset.slot);
    std::ranges::fill(slot, 0);
    for (int i = 0; i < reset.prompt_tokens + reset.generated_tokens; ++i) {
      TokenCount& count = slot[step.history[reset.first_token + i]];
      count = i < reset.prompt_tokens ? kInPrompt : count_generated(count);
    }
  }
}

// The `count` likeliest tokens, with the last of them at the back. A buffer of twice as many is
// halved whenever it fills, and few tokens pass the bar that this sets.
std::span<Sampler::Candidate> Sampler::largest_logits(const float* logits, int count,
                                                      Scratch& scratch) const {
  std::vector<Candidate>& kept = scratch.candidates;
  const auto trim = [&] {
    std::ranges::nth_element(kept, kept.begin() + count - 1, kLikelier);
    kept.resize(count);
    return kept.back().logit;
  };
  kept.clear();
  for (TokenId token = 0; token < count; ++token) kept.push_back({logits[token], token});
  float bar = trim();
  for (TokenId token = count; token < vocabulary_; ++token) {
    if (logits[token] <= bar) continue;
    kept.push_back({logits[token], token});
    if (kept.size() == size_t{2} * count) bar = trim();
  }
  trim();
  return kept;
}

// The smallest logit that top-p keeps, by a selection that halves the candidates each round.
float Sampler::nucleus_floor(const float* logits, double total, float top_p,
                             Scratch& scratch) const {
  const std::vector<float>& weights = scratch.weights;
  // All tokens below this weight together weigh less than what top-p drops.
  const auto negligible = static_cast<float>(0.5 * (1 - top_p) * total / vocabulary_);
  scratch.candidates.clear();
  for (TokenId token = 0; token < vocabulary_; ++token) {
    if (weights[token] > negligible) scratch.candidates.push_back({logits[token], token});
  }
  std::span<Candidate> open = scratch.candidates;
  for (double missing = top_p * total; open.size() > 1;) {
    const std::span<Candidate> upper = open.first(open.size() / 2);
    std::nth_element(open.begin(), open.begin() + std::ssize(upper), open.end(), kLikelier);
    double weight = 0;
    for (const Candidate& candidate : upper) weight += weights[candidate.token];
    if (weight >= missing) {
      open = upper;
    } else {
      missing -= weight;
      open = open.subspan(upper.size());
    }
  }
  return open.front().logit;
}

TokenId Sampler::choose(const StepOutput& output, const float* logits, float largest,
                        Scratch& scratch) const {
  const SamplingParams& params = output.params;
  auto best = static_cast<TokenId>(std::find(logits, logits + vocabulary_, largest) - logits);
  if (params.temperature == 0 || largest == -kInfinity) return best;

  float floor = -kInfinity;
  if (params.top_k > 0 && params.top_k < vocabulary_) {
    floor = largest_logits(logits, params.top_k, scratch).back().logit;
  }
  scratch.weights.resize(vocabulary_);
  float* weights = scratch.weights.data();
  const double total = kernels_.weigh_logits(logits, vocabulary_, largest, params.temperature,
                                             floor, std::min(params.min_p, 1.0F), weights);
  if (params.top_p < 1) floor = nucleus_floor(logits, total, params.top_p, scratch);

  const uint64_t key = noise_key(params.seed, output.position);
  const auto score_of = [&](TokenId token) {
    return (logits[token] - largest) / params.temperature -
           std::log(-std::log1p(-uniform_noise(key, token)));
  };
  // A score is at most log(weight / u), so nearly every token loses without a logarithm.
  const auto bar_of = [](float score) { return 0.999F * std::exp(score); };
  float best_score = score_of(best);
  float bar = bar_of(best_score);
  for (TokenId token = 0; token < vocabulary_; ++token) {
    if (logits[token] < floor || weights[token] <= bar * uniform_noise(key, token)) continue;
    if (const float score = score_of(token); score > best_score) {
      best = token;
      best_score = score;
      bar = bar_of(score);
    }
  }
  return best;
}

// Chooses from a copy with biases, penalties and the mask.
TokenId Sampler::choose_adjusted(const Step& step, const StepOutput& output, const float* logits,
                                 const MaskWord* mask, Scratch& scratch) const {
  scratch.adjusted.assign(logits, logits + vocabulary_);
  float* adjusted = scratch.adjusted.data();
  for (const LogitBias& bias : std::span(step.biases).subspan(output.first_bias, output.biases)) {
    adjusted[bias.token] += bias.bias;
  }
  if (output.params.has_penalties()) {
    const std::span<TokenCount> slot = counts(output.slot);
    for (TokenId token = 0; token < vocabulary_; ++token) {
      adjusted[token] = penalize(adjusted[token], slot[token], output.params);
    }
  }
  if (mask != nullptr) {
    for (TokenId token = 0; token < vocabulary_; ++token) {
      if (!allows(mask, token)) adjusted[token] = -kInfinity;
    }
  }
  const float largest = kernels_.clean_logits(adjusted, vocabulary_);
  if (mask != nullptr && largest == -kInfinity) return first_allowed(mask, vocabulary_);
  return choose(output, adjusted, largest, scratch);
}

SampleResult Sampler::sample(const Step& step, const StepOutput& output, float* logits,
                             const MaskWord* mask, int thread) {
  Scratch& scratch = scratch_[thread];
  const SamplingParams& params = output.params;
  const float largest = kernels_.clean_logits(logits, vocabulary_);

  SampleResult result{.token = output.given};
  if (output.given == kSampleToken) {
    const std::span<TokenCount> slot = counts(output.slot);
    const bool plain = output.biases == 0 && !params.has_penalties() && mask == nullptr;
    result.token = plain ? choose(output, logits, largest, scratch)
                         : choose_adjusted(step, output, logits, mask, scratch);
    std::atomic_ref(last_tokens_[output.slot]).store(result.token, std::memory_order_relaxed);
    if (params.has_penalties()) slot[result.token] = count_generated(slot[result.token]);
  }
  if (params.top_logprobs == kNoLogprobs) return result;

  scratch.weights.resize(vocabulary_);
  const double total =
      kernels_.weigh_logits(logits, vocabulary_, largest, 1, -kInfinity, 0, scratch.weights.data());
  const auto logprob = [&, log_total = std::log(total)](float logit) {
    return logit == -kInfinity ? logit : static_cast<float>(double{logit} - largest - log_total);
  };
  const float chosen = logits[result.token];
  result.logprob = logprob(chosen);
  result.rank = 1;
  for (TokenId token = 0; token < result.token; ++token)
    result.rank += logits[token] >= chosen ? 1 : 0;
  for (TokenId token = result.token; token < vocabulary_; ++token)
    result.rank += logits[token] > chosen ? 1 : 0;
  if (params.top_logprobs > 0) {
    const std::span<Candidate> top =
        largest_logits(logits, std::min(params.top_logprobs, vocabulary_), scratch);
    std::ranges::sort(top, kLikelier);
    for (size_t i = 0; i < top.size(); ++i) result.top[i] = {top[i].token, logprob(top[i].logit)};
  }
  return result;
}

}  // namespace warploom::cpu
