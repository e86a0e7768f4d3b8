#pragma once

#include <array>
#include <cstddef>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "backend/step.h"

namespace warploom {

using PageTokens = std::span<const TokenId, kPageTokens>;

// The parent of a sequence's first page. That page's key also holds the sequence's salt, so
// sequences with different salts share nothing.
inline constexpr PageId kRootPage = -1;

// Which full page continues which other with which tokens. Keys are compared in full: a hash
// collision must never hand one user another's context.
class PrefixTree {
 public:
  explicit PrefixTree(int pages) : nodes_(pages) {}

  std::optional<PageId> find(PageId parent, PageTokens tokens, std::string_view salt) const;
  bool contains(PageId page) const { return nodes_[page].key != nullptr; }

  // Returns the page that now stands for the key: `page`, or the one that was there before.
  PageId insert(PageId parent, PageTokens tokens, std::string_view salt, PageId page);
  // Only a leaf may go: its id will be reused, and children would then hang under other tokens.
  void erase(PageId page);

 private:
  struct Key {
    Key(PageId parent_page, PageTokens page_tokens, std::string_view sequence_salt);
    bool operator==(const Key&) const = default;

    PageId parent;
    std::array<TokenId, kPageTokens> tokens{};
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
