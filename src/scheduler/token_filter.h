#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "scheduler/request.h"

namespace warploom {

void allow_all(std::span<MaskWord> mask, int vocabulary);

// The tokens that end its reply, sorted. A grammar ends on the model's even with `ignore_eos`.
std::vector<TokenId> stop_tokens_of(const Request& request, std::span<const TokenId> end_tokens);

// Everything in a request that rules tokens out, as one mask for each token of its reply. A mask
// depends on the reply so far and on nothing else, so a preemption leaves the filter as it is.
class TokenFilter {
 public:
  // Moves its fields out of `request`. The model's `end_tokens` must outlive the filter.
  TokenFilter(Request& request, std::span<const TokenId> end_tokens, int vocabulary);

  // Whether the token that follows so many generated ones needs a mask.
  bool applies_after(int generated_tokens) const;

  // `generated` only grows from call to call. If no token can follow it, the filter has an ending
  // from then on, and the mask allows everything.
  void fill(std::span<const TokenId> generated, std::span<const TokenId> stop_tokens,
            std::span<MaskWord> mask);

  // After `fill`, which filled the first of `masks`: the masks that would follow each draft.
  // Returns how many drafts got theirs; the other masks allow everything. The filter stays as it
  // is.
  int fill_ahead(std::span<const TokenId> generated, std::span<const TokenId> drafts,
                 std::span<const TokenId> stop_tokens, std::span<MaskWord> masks) const;

  struct Ending {
    FinishReason reason;
    std::string error;  // With FinishReason::kError.
  };
  const std::optional<Ending>& ending() const { return ending_; }

 private:
  TokenFilter(const TokenFilter& other, std::unique_ptr<TokenMatcher> matcher);

  bool apply_constraint(std::span<const TokenId> generated, std::span<MaskWord> mask);
  void apply_lists(std::span<const TokenId> generated, std::span<MaskWord> mask) const;
  void set(std::span<MaskWord> mask, std::span<const TokenId> tokens, bool allowed) const;

  std::span<const TokenId> end_tokens_;
  int vocabulary_;
  int min_tokens_;
  std::vector<MaskWord> allowed_;  // Empty allows all.
  std::vector<std::vector<TokenId>> banned_sequences_;
  std::shared_ptr<const TokenConstraint> constraint_;
  std::unique_ptr<TokenMatcher> matcher_;  // From the first mask on.
  size_t accepted_tokens_ = 0;
  std::optional<Ending> ending_;
};

}  // namespace warploom
