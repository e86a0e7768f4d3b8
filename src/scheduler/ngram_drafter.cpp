#include "scheduler/ngram_drafter.h"

#include <algorithm>
#include <array>
#include <bit>

namespace warploom {
namespace {

constexpr std::array kLengths{6, 3, 2};  // In the order of trust.
constexpr int kMostProbes = 16;          // So that no prompt can make it slow.

bool ends_with(std::span<const TokenId> tokens, std::span<const TokenId> gram) {
  return std::ranges::equal(tokens.last(gram.size()), gram);
}

}  // namespace

std::vector<TokenId> NgramDrafter::draft(std::span<const TokenId> tokens, int count) {
  index(tokens);
  const int from = find(tokens);
  if (from == 0) return {};
  // A draft that reaches the end repeats itself, as the text then would.
  const std::span<const TokenId> since = tokens.subspan(from);
  std::vector<TokenId> drafts(count);
  for (int i = 0; i < count; ++i) drafts[i] = since[i % since.size()];
  return drafts;
}

// The n-grams that end with the last token stay out, as nothing follows them yet.
void NgramDrafter::index(std::span<const TokenId> tokens) {
  if (const size_t wanted = kLengths.size() * std::bit_ceil(2 * tokens.size());
      ends_.size() < wanted) {
    ends_.assign(wanted, 0);
    indexed_ = 0;
  }
  for (; indexed_ < std::ssize(tokens); ++indexed_) {
    for (const int length : kLengths) {
      if (length <= indexed_) entry(tokens, indexed_, length) = indexed_;
    }
  }
}

// The entry that has that n-gram, or else a free one, or else one to give up.
int& NgramDrafter::entry(std::span<const TokenId> tokens, int end, int length) {
  const std::span<const TokenId> gram = tokens.first(end).last(length);
  uint64_t key = 0;
  for (const TokenId token : gram) key = mix_bits(key + static_cast<uint64_t>(token));
  // Each length has its own table.
  const size_t size = ends_.size() / kLengths.size();
  int* table = &ends_[size * (std::ranges::find(kLengths, length) - kLengths.begin())];
  for (int probe = 1;; ++probe, ++key) {
    int& found = table[key & (size - 1)];
    if (found == 0 || probe == kMostProbes || ends_with(tokens.first(found), gram)) return found;
  }
}

int NgramDrafter::find(std::span<const TokenId> tokens) {
  for (const int length : kLengths) {
    if (length > std::ssize(tokens)) continue;
    const int end = entry(tokens, static_cast<int>(tokens.size()), length);
    if (end > 0 && ends_with(tokens.first(end), tokens.last(length))) return end;
  }
  return 0;
}

}  // namespace warploom
