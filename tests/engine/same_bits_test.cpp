// A greedy or seeded request returns the same tokens and logprobs, bit for bit, however it is run.
#include <algorithm>
#include <cmath>
#include <map>
#include <set>

#include "cuda/sizer.h"
#include "engine/rig.h"
#include "scheduler/fake_constraint.h"
#include "scheduler/sequence.h"

namespace warploom {
namespace {

// Enough to cross a page's end twice, which is what it takes to be preempted.
constexpr int kGenerated = 2 * kPageTokens + 6;
constexpr int kNeighbours = 63;

struct Case {
  std::string name;
  Device device = Device::kCpu;
  DType dtype = DType::kBFloat16;
  Shape shape;
  int prompt_tokens = 150;  // Of the shortest probe.
  Quantization quantization = Quantization::kNone;
  bool float8_cache = false;
  Parallelism parallelism;
};

void PrintTo(const Case& tested, std::ostream* out) { *out << tested.name; }

std::vector<Case> all_cases() {
  constexpr Device kCpu = Device::kCpu;
  constexpr Device kCuda = Device::kCuda;
  constexpr DType kHalf = DType::kFloat16;
  constexpr DType kBrain = DType::kBFloat16;
  constexpr Quantization kNone = Quantization::kNone;
  constexpr Quantization kFloat8 = Quantization::kFloat8;
  constexpr Shape kBlocks{.hidden = 192, .intermediate = 320, .window = 77, .float8_blocks = true};
  constexpr Shape kLlama8b{.hidden = 4096,
                           .intermediate = 14336,
                           .query_heads = 32,
                           .kv_heads = 8,
                           .head_dim = 128,
                           .vocabulary = 128256};
  return {{"cpu_bfloat16", kCpu, kBrain, {}},
          {"cpu_float32", kCpu, DType::kFloat32, {}},
          {"cpu_float16_window", kCpu, kHalf, {.window = 77}},
          {"cpu_long", kCpu, kBrain, {.query_heads = 2, .kv_heads = 1}, 2450},
          {"cpu_fp8_weights_and_cache", kCpu, kBrain, {}, 150, kFloat8, true},
          {"cpu_fp8_blocks_and_cache_window", kCpu, kHalf, kBlocks, 150, kNone, true},
          {"cpu_int8", kCpu, kBrain, {}, 150, Quantization::kInt8},
          {"cpu_ranks", kCpu, kBrain, {.experts = 3}, 150, kNone, false, {2, 2, 1, true}},
          {"cuda_bfloat16", kCuda, kBrain, {}},
          {"cuda_float16_window", kCuda, kHalf, {.window = 77}},
          {"cuda_long", kCuda, kBrain, {.head_dim = 128}, 2450},
          {"cuda_long_window", kCuda, kBrain, {.query_heads = 6, .window = 1100}, 2450},
          {"cuda_llama_8b_width", kCuda, kBrain, kLlama8b, 450},
          {"cuda_fp8_blocks_and_cache_window", kCuda, kHalf, kBlocks, 150, kNone, true},
          {"cuda_ranks", kCuda, kBrain, {.experts = 3}, 150, kNone, false, {2, 2, 1, true}},
          {"cuda_fp8_ranks", kCuda, kHalf, {.experts = 3}, 150, kFloat8, true, {.tensor = 4}},
          {"cuda_fp8_long", kCuda, kBrain, {.head_dim = 128}, 2450, kFloat8, true},
          {"cuda_fp8_llama_8b_width", kCuda, kBrain, kLlama8b, 450, kFloat8, true}};
}

class SameBits : public testing::TestWithParam<Case> {
 protected:
  void SetUp() override { skip_unless_present(GetParam().device); }

  // Greedy and seeded requests that between them use every setting.
  static std::vector<Request> probes() {
    std::vector<Request> requests = {
        {.sampling = {.temperature = 0, .top_logprobs = 5}},
        {.sampling = {.seed = 1, .top_logprobs = 0}},
        {.sampling = {.seed = 2,
                      .temperature = 0.8F,
                      .top_k = 40,
                      .top_p = 0.9F,
                      .min_p = 0.01F,
                      .repetition_penalty = 1.3F,
                      .presence_penalty = 0.5F,
                      .frequency_penalty = 0.3F,
                      .top_logprobs = kMaxTopLogprobs},
         .logit_bias = {{5, 3}, {17, -100}},
         .banned_sequences = {{6}, {5, 5}}},
        {.sampling = {.temperature = 0, .frequency_penalty = 1, .top_logprobs = 1},
         .logit_bias = {{9, 4}},
         .constraint = fake_constraint(in_chain)},
        {.sampling = {.seed = 3, .top_p = 0.7F, .top_logprobs = 2}, .prompt_logprobs = true}};
    for (int i = 0; i < std::ssize(requests); ++i) {
      requests[i].prompt = tokens(GetParam().prompt_tokens + 7 * i, i);
      requests[i].max_tokens = kGenerated;
      requests[i].ignore_eos = true;
    }
    return requests;
  }

  static std::vector<TokenId> tokens(int length, uint64_t seed) {
    return random_tokens(length, seed, GetParam().shape.vocabulary);
  }

  static int context_tokens() { return GetParam().prompt_tokens + 4 * kPageTokens; }

  EngineOptions options() const {
    EngineOptions options = folder_.options(GetParam().device);
    const bool is_turing =
        GetParam().device == Device::kCuda && !visible_card(0).shape.kernels.has_bfloat16();
    options.dtype = is_turing ? DType::kFloat16 : GetParam().dtype;
    options.quantization = GetParam().quantization;
    options.float8_cache = GetParam().float8_cache;
    if (GetParam().parallelism.ranks() > 1) spread(options, GetParam().parallelism);
    options.max_model_len = context_tokens();
    options.max_num_seqs = kNeighbours + std::ssize(probes());
    options.kv_cache_tokens = 48 * context_tokens();
    options.enable_prefix_caching = false;
    return options;
  }

  // The probes' replies, each from an otherwise idle engine that reuses no prefix.
  const std::vector<Reply>& alone() const {
    static std::map<std::string, std::vector<Reply>> by_case;
    std::vector<Reply>& replies = by_case[GetParam().name];
    if (replies.empty()) {
      Engine engine(options());
      for (const Request& probe : probes()) replies.push_back(run_alone(engine, probe));
    }
    return replies;
  }

  // `replies` begins with the probes'.
  void expect_as_alone(const std::vector<Reply>& replies) const {
    for (size_t i = 0; i < alone().size(); ++i) {
      SCOPED_TRACE(testing::Message() << "probe " << i);
      expect_same_bits(replies.at(i), alone()[i]);
    }
  }

 private:
  ModelFolder folder_{GetParam().shape};
};

// Otherwise the comparisons below would prove nothing.
TEST_P(SameBits, ProbesGetFullRepliesWithVariedLogprobs) {
  const std::vector<Request> requests = probes();
  for (size_t i = 0; i < requests.size(); ++i) {
    const Reply& reply = alone().at(i);
    EXPECT_EQ(reply.finish, FinishReason::kLength) << reply.error;
    EXPECT_EQ(reply.prompt.size(), requests[i].prompt_logprobs ? requests[i].prompt.size() - 1 : 0);
    ASSERT_EQ(reply.generated.size(), kGenerated);
    std::set<float> logprobs;
    for (const ScoredToken& scored : reply.generated) {
      ASSERT_TRUE(std::isfinite(scored.logprob) && scored.logprob <= 0) << scored.logprob;
      ASSERT_EQ(scored.top.size(), requests[i].sampling.top_logprobs);
      logprobs.insert(scored.logprob);
    }
    EXPECT_GT(logprobs.size(), kGenerated / 2);
  }
}

// Few tokens repeat, so that some drafts are right and some are wrong.
TEST_P(SameBits, WithDrafts) {
  std::vector<Request> requests = probes();
  requests[0].allowed_tokens = {3, 4};
  requests[1].logit_bias = {{3, 100}, {4, 99}};
  requests[4].constraint = fake_constraint(
      [](const auto& reply, TokenId next) { return next < 6 && in_chain(reply, next); });
  std::vector<Reply> expected;
  {
    Engine engine(options());
    expected = run_together(engine, requests);
  }
  EngineOptions speculating = options();
  speculating.speculate = Speculation::kNgram;
  Engine engine(speculating);
  const std::vector<Reply> together = run_together(engine, requests);
  for (size_t i = 0; i < requests.size(); ++i) expect_same_bits(together[i], expected[i]);
  expect_same_bits(run_alone(engine, requests[1]), expected[1]);
  const EngineStats stats = engine.stats();
  EXPECT_GT(stats.accepted_draft_tokens, 0);
  EXPECT_GT(stats.draft_tokens, stats.accepted_draft_tokens);
}

TEST_P(SameBits, AmongOthers) {
  // The probes come in the middle, and the batch shrinks around them.
  std::vector<Request> requests;
  for (int i = 0; i < kNeighbours; ++i) {
    const int length = i % 16 == 0 ? GetParam().prompt_tokens + i : 1 + (i * 37) % 90;
    requests.push_back({.prompt = tokens(length, 100 + i),
                        .max_tokens = 30 + 2 * i,
                        .sampling = {.seed = static_cast<uint64_t>(i),
                                     .temperature = static_cast<float>(i % 3),
                                     .top_k = i % 5,
                                     .presence_penalty = static_cast<float>(i % 2)},
                        .prompt_logprobs = i % 20 == 1,
                        .ignore_eos = true,
                        .min_tokens = i % 7 == 0 ? 20 : 0});
  }
  const std::vector<Request> probed = probes();
  requests.insert(requests.begin() + kNeighbours / 2, probed.begin(), probed.end());

  Engine engine(options());
  const std::vector<Reply> replies = run_together(engine, requests);
  expect_as_alone({replies.begin() + kNeighbours / 2, replies.end()});
  EXPECT_EQ(engine.stats().pages_in_use, 0);
}

TEST_P(SameBits, AtAnyChunkSize) {
  for (const int rows : {1, 7, 64, 101}) {
    SCOPED_TRACE(testing::Message() << rows << " tokens a step");
    EngineOptions chunked = options();
    chunked.max_num_batched_tokens = rows;
    Engine engine(chunked);
    expect_as_alone(run_together(engine, probes()));
  }
}

TEST_P(SameBits, AfterAPrefixHit) {
  EngineOptions caching = options();
  caching.enable_prefix_caching = true;
  Engine engine(caching);

  // Each probe twice: the second reads pages that the first fills, perhaps in the same step.
  std::vector<Request> requests;
  int64_t expected_hits = 0;
  for (const Request& probe : probes()) {
    requests.insert(requests.end(), 2, probe);
    if (probe.prompt_logprobs) continue;
    expected_hits += (std::ssize(probe.prompt) - 1) / kPageTokens * kPageTokens;
  }
  const std::vector<Reply> replies = run_together(engine, requests);
  for (size_t i = 0; i < replies.size(); ++i) expect_same_bits(replies[i], alone()[i / 2]);
  EXPECT_EQ(engine.stats().cached_tokens, expected_hits);

  expect_as_alone(run_together(engine, probes()));
  EXPECT_EQ(engine.stats().cached_tokens, 2 * expected_hits);
}

TEST_P(SameBits, WhenGeneratedTokensComeBackAsAPrompt) {
  EngineOptions caching = options();
  caching.enable_prefix_caching = true;
  Engine engine(caching);
  Request request = probes()[1];
  const Reply first = run_alone(engine, request);
  ASSERT_EQ(first.generated.size(), kGenerated);

  const auto cut = first.generated.begin() + kPageTokens + 9;
  const auto first_prompt_tokens = std::ssize(request.prompt);
  for (auto scored = first.generated.begin(); scored != cut; ++scored) {
    request.prompt.push_back(scored->token);
  }
  request.max_tokens = first.generated.end() - cut;
  const Reply second = run_alone(engine, request);
  EXPECT_GT(second.cached_tokens, first_prompt_tokens);
  EXPECT_EQ(second.generated, std::vector(cut, first.generated.end()));
}

TokenId first_absent_token(const Reply& reply) {
  TokenId token = 0;
  const auto is_it = [&](const auto& scored) { return scored.token == token; };
  while (std::ranges::any_of(reply.generated, is_it)) ++token;
  return token;
}

TEST_P(SameBits, AfterPreemption) {
  // Two sequences are admitted with a page to spare each. The older needs another, and the probe,
  // which needs one too, must go. Each has a stop token that it never draws, or admission would
  // foresee its length.
  const std::vector<Request> requests = probes();
  const int pages = pages_for(static_cast<int>(requests.back().prompt.size()));
  for (const bool prefix_caching : {false, true}) {
    EngineOptions tight = options();
    tight.kv_cache_tokens = 2 * (pages + 1) * kPageTokens;
    tight.enable_prefix_caching = prefix_caching;
    Engine engine(tight);
    for (size_t i = 0; i < requests.size(); ++i) {
      SCOPED_TRACE(testing::Message() << "probe " << i << ", prefix caching " << prefix_caching);
      const Request older{.prompt = tokens(pages * kPageTokens, 200 + i),
                          .max_tokens = kGenerated,
                          .logit_bias = {{0, -100}},
                          .ignore_eos = true,
                          .stop_tokens = {0}};
      Request probe = requests[i];
      probe.stop_tokens = {first_absent_token(alone()[i])};
      const int64_t preemptions = engine.stats().preemptions;
      expect_same_bits(run_together(engine, {older, probe}).back(), alone()[i]);
      EXPECT_GT(engine.stats().preemptions, preemptions);
      EXPECT_EQ(engine.stats().pages_in_use, 0);
    }
  }
}

INSTANTIATE_TEST_SUITE_P(On, SameBits, testing::ValuesIn(all_cases()),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace warploom
