#pragma once

#include <array>
#include <cstddef>
#include <limits>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "backend/step.h"

namespace warploom {

// The parent of a sequence's first page.
inline constexpr PageId kRootPage = -1;

// A sequence, as far as it decides what its pages hold and who may share them.
struct Prefix {
  std::span<const TokenId> tokens;
  std::string_view salt;           // Sequences with different salts share nothing.
  AdapterId adapter = kNoAdapter;  // Nor do those with different adapters.
  // Where a generated token is computed with other bits than a given one: the first such position.
  int generated_from = std::numeric_limits<int>::max();
};

// Which full page continues which other with which tokens. Keys are compared in full: a hash
// collision must never hand one user another's context.
class PrefixTree {
 public:
  explicit PrefixTree(int pages) : nodes_(pages) {}

  // `index` counts the pages of `prefix`, and `parent` is the one before.
  std::optional<PageId> find(PageId parent, const Prefix& prefix, int index) const;
  bool contains(PageId page) const { return nodes_[page].key != nullptr; }

  // Returns the page that now stands for the key: `page`, or the one that was there before.
  PageId insert(PageId parent, const Prefix& prefix, int index, PageId page);
  // Only a leaf may go: its id will be reused, and children would then hang under other tokens.
  void erase(PageId page);

 private:
  struct Key {
    Key(PageId parent_page, const Prefix& prefix, int index);
    bool operator==(const Key&) const = default;

    PageId parent;
    std::array<TokenId, kPageTokens> tokens{};
    int given_tokens;  // The others count as generated.
    AdapterId adapter;
    std::string salt;  // Empty below the first page.
  };
  struct KeyHash {
    size_t operator()(const Key& key) const;
  };
  struct Node {
    const Key* key = nullptr;  // Into pages_.
    int children = 0;
  };

  std::unordered_map<Key, PageId, KeyHash> pages_;
  std::vector<Node> nodes_;  // By page.
};

}  // namespace warploom
