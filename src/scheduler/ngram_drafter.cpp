#include "scheduler/ngram_drafter.h"

#include <algorithm>
#include <array>
#include <bit>

namespace warploom {
namespace {

constexpr std::array kLengths{6, 3, 2};  // In the order of trust.
constexpr size_t kEntriesForAToken = 4 * kLengths.size();
constexpr int kLongestRest = 31;

}  // namespace

std::vector<TokenId> NgramDrafter::draft(std::span<const TokenId> tokens, int count) {
  if (rest_ > 0) {
    --rest_;
    return {};
  }
  index(tokens);
  const int from = find(tokens);
  if (from == 0) return {};
  // A draft that reaches the end repeats itself, as the text then would.
  const std::span<const TokenId> since = tokens.subspan(from);
  std::vector<TokenId> drafts(count);
  for (int i = 0; i < count; ++i) drafts[i] = since[i % since.size()];
  return drafts;
}

void NgramDrafter::note(int accepted) {
  rest_ = accepted > 0 ? 0 : next_rest_;
  next_rest_ = accepted > 0 ? 0 : std::min(2 * next_rest_ + 1, kLongestRest);
}

// The n-grams that end with the last token stay out, as nothing follows them yet.
void NgramDrafter::index(std::span<const TokenId> tokens) {
  if (const size_t wanted = kEntriesForAToken * tokens.size(); ends_.size() < wanted) {
    ends_.assign(std::bit_ceil(wanted), 0);
    indexed_ = 0;
  }
  for (; indexed_ < std::ssize(tokens); ++indexed_) {
    for (const int length : kLengths) {
      if (length <= indexed_) entry(tokens.first(indexed_).last(length)) = indexed_;
    }
  }
}

int& NgramDrafter::entry(std::span<const TokenId> gram) {
  uint64_t key = 0;
  for (const TokenId token : gram) key = mix_bits(key + static_cast<uint64_t>(token));
  return ends_[key & (ends_.size() - 1)];
}

int NgramDrafter::find(std::span<const TokenId> tokens) {
  for (const int length : kLengths) {
    if (length > std::ssize(tokens)) continue;
    const int end = entry(tokens.last(length));
    if (end >= length && std::ranges::equal(tokens.first(end).last(length), tokens.last(length))) {
      return end;
    }
  }
  return 0;
}

}  // namespace warploom
