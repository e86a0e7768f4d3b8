// A rule for which tokens a reply may hold, such as a grammar.
#pragma once

#include <memory>
#include <span>

#include "backend/sampling.h"

namespace warploom {

// Follows one reply. One thread at a time calls it, not always the same one, while the forward pass
// runs. An exception ends that request alone, with the exception's message.
class TokenMatcher {
 public:
  virtual ~TokenMatcher() = default;

  // `mask` comes with every token of the model's vocabulary allowed. Clears those that cannot come
  // next, and returns whether the reply may end here. That answer alone decides on the model's end
  // tokens, and if it is true and nothing else is left, the reply ends.
  virtual bool narrow(std::span<MaskWord> mask) = 0;
  // The token that came next. It is one that `narrow` left, and never an end token.
  virtual void accept(TokenId token) = 0;
  // One that goes on from here by itself, to follow drafts. Null if there can be none.
  virtual std::unique_ptr<TokenMatcher> clone() const { return nullptr; }
};

// Immutable, so any number of requests and threads may share one.
class TokenConstraint {
 public:
  virtual ~TokenConstraint() = default;

  virtual std::unique_ptr<TokenMatcher> start() const = 0;  // At the reply's first token.
};

}  // namespace warploom
