#include "engine/validation.h"

#include <gtest/gtest.h>

#include <limits>
#include <string>

#include "base/error.h"

namespace warploom {
namespace {

constexpr int kVocabulary = 2000;
constexpr int kContext = 10;
constexpr float kNan = std::numeric_limits<float>::quiet_NaN();
constexpr float kInfinity = std::numeric_limits<float>::infinity();

// The field at fault, which the message must name too; empty for a good request.
std::string fault_in(Request request) {
  try {
    validate(request, kVocabulary, kContext);
    return "";
  } catch (const FieldError& error) {
    EXPECT_NE(std::string(error.what()).find(error.field()), std::string::npos) << error.what();
    return error.field();
  }
}

std::string fault_in_sampling(SamplingParams sampling) {
  return fault_in({.prompt = {1}, .sampling = sampling});
}

TEST(Validation, ThePromptAndTheReplyMustFitTheContext) {
  using Tokens = std::vector<TokenId>;
  EXPECT_EQ(fault_in({}), "prompt");
  EXPECT_EQ(fault_in({.prompt = Tokens(9)}), "");
  EXPECT_EQ(fault_in({.prompt = Tokens(10)}), "prompt");
  EXPECT_EQ(fault_in({.prompt = Tokens(10), .max_tokens = 0}), "");
  EXPECT_EQ(fault_in({.prompt = Tokens(11), .max_tokens = 0}), "prompt");
  EXPECT_EQ(fault_in({.prompt = Tokens(4), .max_tokens = 6}), "");
  for (const int max_tokens : {7, -1, std::numeric_limits<int>::max()}) {
    EXPECT_EQ(fault_in({.prompt = Tokens(4), .max_tokens = max_tokens}), "max_tokens");
  }
}

TEST(Validation, TokenIdsMustBeInTheVocabulary) {
  EXPECT_EQ(fault_in({.prompt = {0, kVocabulary - 1}}), "");
  for (const TokenId token : {-1, kVocabulary}) {
    EXPECT_EQ(fault_in({.prompt = {1, token}}), "prompt");
    EXPECT_EQ(fault_in({.prompt = {1}, .logit_bias = {{token, 1}}}), "logit_bias");
    EXPECT_EQ(fault_in({.prompt = {1}, .stop_tokens = {token}}), "stop_token_ids");
    EXPECT_EQ(fault_in({.prompt = {1}, .allowed_tokens = {token}}), "allowed_token_ids");
    EXPECT_EQ(fault_in({.prompt = {1}, .banned_sequences = {{1, token}}}), "bad_words");
  }
}

TEST(Validation, NumbersMustBeFiniteAndInRange) {
  for (const float bad : {kNan, kInfinity, -kInfinity, -101.0F}) {
    EXPECT_EQ(fault_in_sampling({.temperature = bad}), "temperature");
    EXPECT_EQ(fault_in_sampling({.top_p = bad}), "top_p");
    EXPECT_EQ(fault_in_sampling({.min_p = bad}), "min_p");
    EXPECT_EQ(fault_in_sampling({.repetition_penalty = bad}), "repetition_penalty");
    EXPECT_EQ(fault_in_sampling({.presence_penalty = bad}), "presence_penalty");
    EXPECT_EQ(fault_in_sampling({.frequency_penalty = bad}), "frequency_penalty");
    EXPECT_EQ(fault_in({.prompt = {1}, .logit_bias = {{1, bad}}}), "logit_bias");
  }
  EXPECT_EQ(fault_in_sampling({.top_k = -2}), "top_k");
  EXPECT_EQ(fault_in_sampling({.top_p = 0}), "top_p");
  EXPECT_EQ(fault_in_sampling({.repetition_penalty = 0}), "repetition_penalty");
  EXPECT_EQ(fault_in_sampling({.top_logprobs = kMaxTopLogprobs + 1}), "top_logprobs");
}

TEST(Validation, BiasesAreFewAndDistinct) {
  EXPECT_EQ(fault_in({.prompt = {1}, .logit_bias = {{1, 1}, {2, 1}, {1, 2}}}), "logit_bias");
  Request request{.prompt = {1}};
  for (TokenId token = 0; token < kMaxLogitBiases; ++token)
    request.logit_bias.push_back({token, 1});
  EXPECT_EQ(fault_in(request), "");
  request.logit_bias.push_back({kMaxLogitBiases, 1});
  EXPECT_EQ(fault_in(request), "logit_bias");
}

TEST(Validation, RewritesWhatBackEndsDoNotAccept) {
  Request request{.prompt = {1}, .sampling = {.temperature = 1e-30F, .top_k = -1}};
  validate(request, kVocabulary, kContext);
  EXPECT_EQ(request.sampling.temperature, 1e-5F);
  EXPECT_EQ(request.sampling.top_k, 0);

  request.sampling.temperature = 0;
  validate(request, kVocabulary, kContext);
  EXPECT_EQ(request.sampling.temperature, 0);
}

TEST(Validation, MinTokensBansAndSaltsHaveLimits) {
  EXPECT_EQ(fault_in({.prompt = {1}, .min_tokens = 9}), "");
  EXPECT_EQ(fault_in({.prompt = {1}, .min_tokens = 10}), "min_tokens");
  EXPECT_EQ(fault_in({.prompt = {1}, .min_tokens = -1}), "min_tokens");
  EXPECT_EQ(fault_in({.prompt = {1}, .max_tokens = 2, .min_tokens = 3}), "min_tokens");
  EXPECT_EQ(fault_in({.prompt = {1}, .banned_sequences = {std::vector(kMaxBannedTokens + 1, 0)}}),
            "bad_words");
  EXPECT_EQ(fault_in({.prompt = {1}, .cache_salt = std::string(kMaxCacheSaltBytes + 1, 'a')}),
            "cache_salt");
}

}  // namespace
}  // namespace warploom
