#pragma once

#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "scheduler/constraint.h"
#include "warploom/warploom.h"

namespace warploom::capi {

// One request's warploom_mask_fn.
class CallerMask : public TokenConstraint, public std::enable_shared_from_this<CallerMask> {
 public:
  // While one lives, every mask allows everything on this thread, without a call. Starting a
  // request tries its first token, but the callback belongs on the engine's threads.
  class Muted {
   public:
    Muted();
    ~Muted();
    Muted(const Muted&) = delete;
    Muted& operator=(const Muted&) = delete;
  };

  CallerMask(warploom_mask_fn callback, void* user_data, std::vector<TokenId> end_tokens);

  std::unique_ptr<TokenMatcher> start() const override;

  // Waits for a running call, and prevents any more. A reply can end, as at a stop string, a few
  // steps before the engine lets go of its request.
  void revoke();

 private:
  class Matcher;

  mutable std::mutex mutex_;
  warploom_mask_fn callback_;
  void* user_data_;
  std::vector<TokenId> end_tokens_;  // All inside the vocabulary.
};

}  // namespace warploom::capi
