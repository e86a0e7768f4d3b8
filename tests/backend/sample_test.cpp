#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <numeric>

#include "backend/rig.h"

namespace warploom {
namespace {

constexpr int kSlots = 64;

// Token ids from the largest logit down, lowest id first among equals.
template <typename T>
std::vector<TokenId> ranking(const std::vector<T>& logits) {
  std::vector<TokenId> order(logits.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, [&](TokenId a, TokenId b) { return logits[a] > logits[b]; });
  return order;
}

// Steps 4 and 5 of backend/sampling.h, by sorting, in float64.
TokenId reference_sample(const std::vector<float>& logits, const std::vector<TokenId>& order,
                         const SamplingParams& params, int position) {
  const auto scaled = [&](size_t rank) {
    return (double{logits[order[rank]]} - logits[order[0]]) / params.temperature;
  };
  const auto with_ties = [&](size_t count) {
    while (count < order.size() && scaled(count) == scaled(count - 1)) ++count;
    return count;
  };
  size_t kept = 0;
  while (kept < order.size() && std::exp(scaled(kept)) >= params.min_p) ++kept;
  if (params.top_k > 0) kept = with_ties(std::min<size_t>(kept, params.top_k));
  if (params.top_p < 1) {
    double total = 0;
    for (size_t rank = 0; rank < kept; ++rank) total += std::exp(scaled(rank));
    size_t count = 0;
    for (double mass = 0; mass < params.top_p * total; ++count) mass += std::exp(scaled(count));
    kept = with_ties(count);
  }
  TokenId best = 0;
  double best_score = -std::numeric_limits<double>::infinity();
  for (size_t rank = 0; rank < kept; ++rank) {
    const double u = uniform_noise(noise_key(params.seed, position), order[rank]);
    const double score = scaled(rank) - std::log(-std::log1p(-u));
    if (score > best_score) {
      best = order[rank];
      best_score = score;
    }
  }
  return best;
}

class SampleTest : public BackendTest {
 protected:
  void start(int vocabulary) {
    backend_ = make_backend({kSlots, kSlots, kSlots, kPageTokens}, {1, 1, 64}, vocabulary);
    logits_ = backend_->allocate(Rows::kOutputs, vocabulary, Role::kFloat32);
    for (int token = 0; token < 16; ++token) table_.insert(table_.end(), 8, float(token));
    embedding_ = &backend_->pack({source_of(table_, 16, 8)});
    embedded_ = backend_->allocate(Rows::kTokens, 8, Role::kHidden);
    backend_->start(1, [this] {
      backend_->embed(*embedding_, 1, nullptr, embedded_);
      backend_->sample(logits_);
    });
  }

  // A step in which slot i samples by params[i].
  static Step step_of(const std::vector<SamplingParams>& params, int position = 0) {
    Step step{.pages = {0}};
    for (int i = 0; i < std::ssize(params); ++i) {
      step.sequences.push_back({i, i, 1, position, 0});
      step.tokens.push_back(0);
      step.outputs.push_back({i, i, position, kSampleToken, 0, 0, params[i]});
    }
    return step;
  }

  // Gives every output the same logits.
  std::vector<SampleResult> sample(const Step& step, const std::vector<float>& logits,
                                   const std::vector<MaskWord>& masks = {}) {
    std::vector<float> all;
    for (size_t i = 0; i < step.outputs.size(); ++i) {
      all.insert(all.end(), logits.begin(), logits.end());
    }
    backend_->write(logits_, all);
    backend_->submit(step);
    if (step.masks > 0) backend_->sample_masked(masks);
    const std::span<const SampleResult> results = backend_->wait();
    return {results.begin(), results.end()};
  }

  // The token that the last step's first row embedded.
  float embedded_token() { return backend_->read(embedded_, 1)[0]; }

 private:
  std::unique_ptr<Backend> backend_;
  Matrix logits_;
  std::vector<float> table_;
  const Linear* embedding_ = nullptr;
  Matrix embedded_;
};

TEST_P(SampleTest, ReportsLogprobsOfTheRawLogits) {
  constexpr int kVocabulary = 50257;
  start(kVocabulary);
  const std::vector<float> logits = noise(kVocabulary, 1, 3);  // In 16 bits, with many ties.
  const std::vector<TokenId> order = ranking(logits);
  double total = 0;
  for (const double logit : logits) total += std::exp(logit);

  Step step = step_of({{.temperature = 0, .top_logprobs = kMaxTopLogprobs},
                       {.top_logprobs = 0},
                       {.temperature = 0.5F, .top_logprobs = 3}});
  step.outputs[1].given = kVocabulary - 1;
  step.outputs[2].biases = 1;
  step.biases = {{77, 100}};
  const std::vector<SampleResult> results = sample(step, logits);

  ASSERT_EQ(results.size(), 3);
  EXPECT_EQ(results[0].token, order[0]);
  EXPECT_EQ(results[1].token, kVocabulary - 1);
  EXPECT_EQ(results[2].token, 77);
  for (size_t i = 0; i < results.size(); ++i) {
    EXPECT_NEAR(results[i].logprob, logits[results[i].token] - std::log(total), 1e-5);
    EXPECT_EQ(results[i].rank, std::ranges::find(order, results[i].token) - order.begin() + 1);
    for (int rank = 0; rank < step.outputs[i].params.top_logprobs; ++rank) {
      EXPECT_EQ(results[i].top[rank].token, order[rank]);
      EXPECT_NEAR(results[i].top[rank].logprob, logits[order[rank]] - std::log(total), 1e-5);
    }
  }
}

TEST_P(SampleTest, CutsAndDrawsAsSortingWould) {
  constexpr int kVocabulary = 9001;
  start(kVocabulary);
  const std::vector<float> logits = noise(kVocabulary, 2, 2);
  const std::vector<TokenId> order = ranking(logits);
  const std::vector<SamplingParams> settings{
      {.temperature = 1},
      {.temperature = 5, .top_k = 3},
      {.temperature = 2, .top_k = 2000},
      {.top_k = 1'000'000},
      {.top_p = 0.3F},
      {.temperature = 0.6F, .top_p = 0.9F},
      {.top_p = 1e-9F},
      {.temperature = 1.5F, .min_p = 0.2F},
      {.temperature = 3, .top_k = 40, .top_p = 0.5F, .min_p = 0.05F},
      {.temperature = 1e-5F}};
  for (size_t i = 0; i < settings.size(); ++i) {
    std::vector<SamplingParams> params(24, settings[i]);
    for (size_t slot = 0; slot < params.size(); ++slot) params[slot].seed = 100 * i + slot;
    const std::vector<SampleResult> results = sample(step_of(params, 5), logits);
    for (size_t slot = 0; slot < params.size(); ++slot) {
      EXPECT_EQ(results[slot].token, reference_sample(logits, order, params[slot], 5))
          << "setting " << i << ", slot " << slot;
    }
  }
}

TEST_P(SampleTest, DrawsEachTokenAtItsProbability) {
  const std::vector<double> probabilities{0.5, 0.25, 0.15, 0.07, 0.03};
  start(5);
  std::vector<float> logits(5);
  for (int token = 0; token < 5; ++token) logits[token] = std::log(float(probabilities[token]));
  std::vector<SamplingParams> params(kSlots);
  for (int slot = 0; slot < kSlots; ++slot) params[slot].seed = slot;

  constexpr int kPositions = 24;
  std::vector<int> counts(5);
  for (int position = 0; position < kPositions; ++position) {
    for (const SampleResult& result : sample(step_of(params, position), logits)) {
      ++counts.at(result.token);
    }
  }
  double chi_square = 0;
  for (int token = 0; token < 5; ++token) {
    const double expected = probabilities[token] * kSlots * kPositions;
    chi_square += std::pow(counts[token] - expected, 2) / expected;
  }
  EXPECT_LT(chi_square, 18.47);  // p = 0.001 at four degrees of freedom.
}

TEST_P(SampleTest, PenalizesWhatTheSlotHasSeen) {
  start(5);
  const auto tokens = [&](const SamplingParams& params, const std::vector<float>& logits) {
    Step step = step_of({params});
    step.history = {0, 0, 1};  // The prompt holds 0, and 1 was generated.
    step.resets = {{0, 0, 2, 1}};
    std::vector<TokenId> sampled;
    for (int i = 0; i < 4; ++i) {
      sampled.push_back(sample(step, logits)[0].token);
      step.resets.clear();
    }
    return sampled;
  };
  EXPECT_EQ(tokens({.temperature = 0, .repetition_penalty = 2}, {8, 7, 6, 5, 1}),
            (std::vector{2, 3, 0, 0}));
  EXPECT_EQ(tokens({.temperature = 0, .repetition_penalty = 2}, {-2, -2.5, -3, -3.5, -9}),
            (std::vector{2, 3, 0, 0}));
  EXPECT_EQ(tokens({.temperature = 0, .presence_penalty = 1.5}, {8, 7.9F, 7, 1, 1}),
            (std::vector{0, 2, 0, 0}));
  EXPECT_EQ(tokens({.temperature = 0, .frequency_penalty = 1}, {8, 8.5, 6.7F, 1, 1}),
            (std::vector{0, 1, 0, 2}));
}

TEST_P(SampleTest, KeepsTheSampledTokenForTheNextStep) {
  start(5);
  Step step = step_of({{.temperature = 0}});
  sample(step, {0, 0, 0, 9, 0});
  step.outputs[0].given = 1;  // Scoring leaves the slot alone.
  sample(step, {0, 0, 0, 0, 9});
  step.tokens = {kTokenFromSlot};
  sample(step, {9, 0, 0, 0, 0});
  EXPECT_EQ(embedded_token(), 3);
}

TEST_P(SampleTest, StaysInsideTheVocabularyWhateverTheLogits) {
  start(3);
  const float nan = std::nanf("");
  const float infinity = std::numeric_limits<float>::infinity();
  const Step step = step_of({{.temperature = 0, .top_logprobs = 3},
                             {.top_logprobs = 0},
                             {.top_k = 2, .top_p = 0.5F, .min_p = 0.1F}});
  for (const SampleResult& result : sample(step, {nan, 1, nan})) EXPECT_EQ(result.token, 1);
  for (const float value : {nan, infinity, -infinity}) {
    for (const SampleResult& result : sample(step, {value, value, value})) {
      EXPECT_TRUE(result.token >= 0 && result.token < 3) << result.token;
    }
  }
}

TEST_P(SampleTest, MasksBeforeCuttingAndKeepsTheRawLogprobs) {
  constexpr int kVocabulary = 9001;
  constexpr int kWords = mask_words(kVocabulary);
  start(kVocabulary);
  const std::vector<float> logits = noise(kVocabulary, 3, 2);
  const std::vector<SamplingParams> settings{
      {.temperature = 0}, {.temperature = 1}, {.temperature = 5, .top_k = 3},
      {.top_k = 2000},    {.top_p = 0.3F},    {.temperature = 1.5F, .min_p = 0.2F}};
  // Each setting with one token in so many allowed; the first has no mask.
  std::vector<SamplingParams> params;
  std::vector<int> sparseness;
  for (const int one_in : {1, 2, 37, 3000, kVocabulary}) {
    for (SamplingParams setting : settings) {
      setting.seed = params.size();
      setting.top_logprobs = 2;
      params.push_back(setting);
      sparseness.push_back(one_in);
    }
  }
  Step step = step_of(params, 5);
  std::vector<MaskWord> masks;
  std::vector<TokenId> expected;
  for (size_t i = 0; i < params.size(); ++i) {
    std::vector<float> masked = logits;
    if (sparseness[i] > 1) {
      step.outputs[i].mask = step.masks++;
      masks.resize(masks.size() + kWords);
      const std::span<MaskWord> mask = std::span(masks).last(kWords);
      for (TokenId token = 0; token < kVocabulary; ++token) {
        if ((token + i + 1) % sparseness[i] == 0) {
          mask[token / kMaskWordBits] |= mask_bit(token);
        } else {
          masked[token] = -std::numeric_limits<float>::infinity();
        }
      }
    }
    const std::vector<TokenId> order = ranking(masked);
    expected.push_back(params[i].temperature == 0 ? order[0]
                                                  : reference_sample(masked, order, params[i], 5));
  }
  const std::vector<SampleResult> results = sample(step, logits, masks);

  Step scoring = step_of(params, 5);
  for (size_t i = 0; i < params.size(); ++i) scoring.outputs[i].given = expected[i];
  const std::vector<SampleResult> unmasked = sample(scoring, logits);
  const std::vector<TokenId> order = ranking(logits);
  for (size_t i = 0; i < params.size(); ++i) {
    SCOPED_TRACE(testing::Message() << "output " << i);
    EXPECT_EQ(results[i].token, expected[i]);
    EXPECT_EQ(std::bit_cast<uint32_t>(results[i].logprob),
              std::bit_cast<uint32_t>(unmasked[i].logprob));
    EXPECT_EQ(results[i].rank, std::ranges::find(order, expected[i]) - order.begin() + 1);
    EXPECT_EQ(results[i].top[1].token, order[1]);
  }
}

TEST_P(SampleTest, StaysInsideTheMaskWhateverTheLogitsAndBiases) {
  start(5);
  Step step = step_of({{.temperature = 0}, {.top_k = 2, .top_p = 0.5F}, {.temperature = 3e38F}});
  for (StepOutput& output : step.outputs) {
    output.mask = step.masks++;
    output.biases = 1;
  }
  step.biases = {{0, 100}};
  const float infinity = std::numeric_limits<float>::infinity();
  for (const float value : {-1e30F, std::nanf(""), infinity, -infinity}) {
    for (const SampleResult& result : sample(step, {1, infinity, 1, value, 1}, {8, 8, 8})) {
      EXPECT_EQ(result.token, 3) << value;
    }
  }
}

INSTANTIATE_FOR_ALL_TARGETS(SampleTest);

}  // namespace
}  // namespace warploom
