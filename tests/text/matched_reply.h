// What a constraint allows of a reply.
#pragma once

#include <algorithm>
#include <memory>
#include <string>
#include <vector>

#include "scheduler/constraint.h"
#include "text/tokenizer.h"

namespace warploom {

inline constexpr TokenId kReplyEnd = -1;

// With kReplyEnd first, if the reply may end.
inline std::vector<TokenId> allowed_tokens(TokenMatcher& matcher, const Tokenizer& tokenizer) {
  std::vector<MaskWord> mask(mask_words(tokenizer.size()), ~MaskWord{0});
  std::vector<TokenId> tokens;
  if (matcher.narrow(mask)) tokens.push_back(kReplyEnd);
  for (TokenId token = 0; token < tokenizer.size(); ++token) {
    if (allows(mask.data(), token) && token != tokenizer.end_tokens().at(0)) {
      tokens.push_back(token);
    }
  }
  return tokens;
}

// Null unless the constraint allows `text`.
inline std::unique_ptr<TokenMatcher> matcher_after(const TokenConstraint& constraint,
                                                   const Tokenizer& tokenizer,
                                                   const std::string& text) {
  auto matcher = constraint.start();
  for (const TokenId token : tokenizer.encode(text, SpecialTokens::kWithout)) {
    if (std::ranges::count(allowed_tokens(*matcher, tokenizer), token) == 0) return nullptr;
    matcher->accept(token);
  }
  return matcher;
}

inline bool is_whole_reply(const TokenConstraint& constraint, const Tokenizer& tokenizer,
                           const std::string& text) {
  const auto matcher = matcher_after(constraint, tokenizer, text);
  return matcher && allowed_tokens(*matcher, tokenizer).at(0) == kReplyEnd;
}

}  // namespace warploom
