// A request's events joined up, in a form that compares bit for bit.
#pragma once

#include <gtest/gtest.h>

#include <bit>
#include <cstdint>
#include <optional>
#include <ostream>
#include <string>
#include <vector>

#include "scheduler/request.h"

namespace warploom {

inline bool operator==(const TokenLogprob& a, const TokenLogprob& b) {
  return a.token == b.token &&
         std::bit_cast<uint32_t>(a.logprob) == std::bit_cast<uint32_t>(b.logprob);
}

inline bool operator==(const ScoredToken& a, const ScoredToken& b) {
  return TokenLogprob{a.token, a.logprob} == TokenLogprob{b.token, b.logprob} && a.top == b.top &&
         a.rank == b.rank;
}

inline void PrintTo(const ScoredToken& scored, std::ostream* out) {
  *out << scored.token << ':' << std::hexfloat << scored.logprob << std::defaultfloat;
}

struct Reply {
  // Also checks the order that Event promises.
  void append(const Event& event) {
    EXPECT_FALSE(finish) << "an event followed the final one";
    EXPECT_TRUE(event.prompt.empty() || generated.empty()) << "prompt logprobs came late";
    prompt.insert(prompt.end(), event.prompt.begin(), event.prompt.end());
    generated.insert(generated.end(), event.generated.begin(), event.generated.end());
    cached_tokens = event.cached_tokens;
    finish = event.finish;
    error = event.error;
    request_at_fault = event.request_at_fault;
    scheduled = event.scheduled;
  }

  std::vector<TokenId> tokens() const {
    std::vector<TokenId> ids;
    ids.reserve(generated.size());
    for (const ScoredToken& scored : generated) ids.push_back(scored.token);
    return ids;
  }

  std::vector<ScoredToken> prompt;
  std::vector<ScoredToken> generated;
  int cached_tokens = 0;
  std::optional<FinishReason> finish;
  std::string error;
  bool request_at_fault = false;
  std::optional<std::chrono::steady_clock::time_point> scheduled;
};

inline void expect_same_bits(const Reply& actual, const Reply& expected) {
  EXPECT_EQ(actual.prompt, expected.prompt);
  EXPECT_EQ(actual.generated, expected.generated);
  EXPECT_EQ(actual.finish, expected.finish) << actual.error;
}

}  // namespace warploom
