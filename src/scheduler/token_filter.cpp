#include "scheduler/token_filter.h"

#include <algorithm>
#include <exception>
#include <utility>

#include "base/error.h"

namespace warploom {
namespace {

bool is_empty(std::span<const MaskWord> mask) {
  return std::ranges::all_of(mask, [](MaskWord word) { return word == 0; });
}

}  // namespace

std::vector<TokenId> stop_tokens_of(const Request& request, std::span<const TokenId> end_tokens) {
  std::vector<TokenId> tokens = request.stop_tokens;
  if (!request.ignore_eos || request.constraint) {
    tokens.insert(tokens.end(), end_tokens.begin(), end_tokens.end());
  }
  std::ranges::sort(tokens);
  return tokens;
}

TokenFilter::TokenFilter(Request& request, std::span<const TokenId> end_tokens, int vocabulary)
    : end_tokens_(end_tokens),
      vocabulary_(vocabulary),
      min_tokens_(request.min_tokens),
      banned_sequences_(std::move(request.banned_sequences)),
      constraint_(std::move(request.constraint)) {
  if (request.allowed_tokens.empty()) return;
  allowed_.resize(mask_words(vocabulary));
  set(allowed_, request.allowed_tokens, true);
}

TokenFilter::TokenFilter(const TokenFilter& other, std::unique_ptr<TokenMatcher> matcher)
    : end_tokens_(other.end_tokens_),
      vocabulary_(other.vocabulary_),
      min_tokens_(other.min_tokens_),
      allowed_(other.allowed_),
      banned_sequences_(other.banned_sequences_),
      constraint_(other.constraint_),
      matcher_(std::move(matcher)),
      accepted_tokens_(other.accepted_tokens_) {}

bool TokenFilter::applies_after(int generated_tokens) const {
  return constraint_ || !allowed_.empty() || !banned_sequences_.empty() ||
         generated_tokens < min_tokens_;
}

void TokenFilter::fill(std::span<const TokenId> generated, std::span<const TokenId> stop_tokens,
                       std::span<MaskWord> mask) {
  try {
    allow_all(mask, vocabulary_);
    const bool may_end = constraint_ && apply_constraint(generated, mask);
    apply_lists(generated, mask);
    if (std::ssize(generated) < min_tokens_) set(mask, stop_tokens, false);
    if (!is_empty(mask)) return;
    if (!may_end) {
      throw Error(
          "the output format, allowed_token_ids, bad_words and min_tokens together allow no token");
    }
    set(mask, end_tokens_, true);
    if (!is_empty(mask)) return;
    ending_ = {FinishReason::kStop};
  } catch (const std::exception& error) {
    ending_ = {FinishReason::kError, fmt::format("the reply cannot go on after {} tokens: {}",
                                                 generated.size(), error.what())};
  }
  allow_all(mask, vocabulary_);
}

// Where the copy fails or ends, the filter itself will when it gets there.
int TokenFilter::fill_ahead(std::span<const TokenId> generated, std::span<const TokenId> drafts,
                            std::span<const TokenId> stop_tokens, std::span<MaskWord> masks) const {
  const size_t words = mask_words(vocabulary_);
  const auto mask = [&](size_t index) { return masks.subspan(index * words, words); };
  for (size_t i = 1; i <= drafts.size(); ++i) allow_all(mask(i), vocabulary_);
  const auto may_follow = [&](size_t i) {
    return allows(mask(i).data(), drafts[i]) && !std::ranges::binary_search(stop_tokens, drafts[i]);
  };
  if (ending_ || drafts.empty() || !may_follow(0)) return 0;
  std::unique_ptr<TokenMatcher> matcher;
  try {
    if (constraint_) matcher = matcher_->clone();
  } catch (const std::exception&) {
    return 0;
  }
  if (constraint_ && !matcher) return 0;

  TokenFilter ahead(*this, std::move(matcher));
  std::vector<TokenId> reply(generated.begin(), generated.end());
  int filled = 0;
  for (; filled < std::ssize(drafts) && may_follow(filled); ++filled) {
    reply.push_back(drafts[filled]);
    ahead.fill(reply, stop_tokens, mask(filled + 1));
    if (ahead.ending()) break;
  }
  return filled;
}

// Returns whether the reply may end here.
bool TokenFilter::apply_constraint(std::span<const TokenId> generated, std::span<MaskWord> mask) {
  if (!matcher_) matcher_ = constraint_->start();
  while (accepted_tokens_ < generated.size()) matcher_->accept(generated[accepted_tokens_++]);
  const MaskWord inside_vocabulary = mask.back();
  const bool may_end = matcher_->narrow(mask);
  mask.back() &= inside_vocabulary;
  set(mask, end_tokens_, may_end);
  return may_end;
}

void TokenFilter::apply_lists(std::span<const TokenId> generated, std::span<MaskWord> mask) const {
  for (size_t i = 0; i < allowed_.size(); ++i) mask[i] &= allowed_[i];
  for (const std::span<const TokenId> banned : banned_sequences_) {
    const size_t lead = banned.size() - 1;
    if (lead <= generated.size() && std::ranges::equal(banned.first(lead), generated.last(lead))) {
      set(mask, banned.last(1), false);
    }
  }
}

// A checkpoint may name end tokens that its model lacks.
void TokenFilter::set(std::span<MaskWord> mask, std::span<const TokenId> tokens,
                      bool allowed) const {
  for (const TokenId token : tokens) {
    if (token < 0 || token >= vocabulary_) continue;
    MaskWord& word = mask[token / kMaskWordBits];
    word = allowed ? word | mask_bit(token) : word & ~mask_bit(token);
  }
}

void allow_all(std::span<MaskWord> mask, int vocabulary) {
  std::ranges::fill(mask, ~MaskWord{0});
  if (vocabulary % kMaskWordBits != 0) mask.back() = mask_bit(vocabulary) - 1;
}

}  // namespace warploom
