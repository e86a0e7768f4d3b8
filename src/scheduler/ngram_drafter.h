#pragma once

#include <span>
#include <vector>

#include "backend/sampling.h"

namespace warploom {

// Guesses that a sequence goes on as it did the last time that it ended in the same few tokens.
class NgramDrafter {
 public:
  // Up to `count` tokens, or none. `tokens` only grows from call to call.
  std::vector<TokenId> draft(std::span<const TokenId> tokens, int count);

 private:
  void index(std::span<const TokenId> tokens);
  int& entry(std::span<const TokenId> tokens, int end, int length);
  int find(std::span<const TokenId> tokens);

  // A hash table for each length: where each n-gram last ended, or 0.
  std::vector<int> ends_;
  int indexed_ = 0;  // No n-gram that ends here or later is in it.
};

}  // namespace warploom
