#pragma once

#include <functional>
#include <limits>
#include <memory>
#include <utility>
#include <vector>

#include "scheduler/constraint.h"

namespace warploom {

using TokenRule = std::function<bool(const std::vector<TokenId>& reply, TokenId next)>;

// Allows what `rule` does, and may end once the reply has `least_tokens`.
inline std::shared_ptr<const TokenConstraint> fake_constraint(
    TokenRule rule, size_t least_tokens = std::numeric_limits<size_t>::max()) {
  struct Fake final : TokenConstraint, TokenMatcher {
    std::unique_ptr<TokenMatcher> start() const override { return std::make_unique<Fake>(*this); }
    std::unique_ptr<TokenMatcher> clone() const override { return start(); }
    void accept(TokenId token) override { reply.push_back(token); }
    bool narrow(std::span<MaskWord> mask) override {
      for (TokenId token = 0; token < std::ssize(mask) * kMaskWordBits; ++token) {
        if (!rule(reply, token)) mask[token / kMaskWordBits] &= ~mask_bit(token);
      }
      return reply.size() >= least_tokens;
    }

    TokenRule rule;
    size_t least_tokens = 0;
    std::vector<TokenId> reply;
  };
  auto fake = std::make_shared<Fake>();
  fake->rule = std::move(rule);
  fake->least_tokens = least_tokens;
  return fake;
}

// Allows a third of the tokens. Which third depends on the reply's last token and on its length.
inline bool in_chain(const std::vector<TokenId>& reply, TokenId next) {
  return (next + reply.size() + (reply.empty() ? 0 : reply.back() / 3)) % 3 == 0;
}

}  // namespace warploom
