#include "cache/prefix_tree.h"

#include <algorithm>
#include <string_view>

#include "base/error.h"
#include "base/math.h"

namespace warploom {

PrefixTree::Key::Key(PageId parent_page, PageTokens page_tokens, std::string_view sequence_salt)
    : parent(parent_page), salt(parent_page == kRootPage ? sequence_salt : std::string_view()) {
  std::ranges::copy(page_tokens, tokens.begin());
}

size_t PrefixTree::KeyHash::operator()(const Key& key) const {
  const std::hash<std::string_view> hash;
  const size_t of_tokens = hash({reinterpret_cast<const char*>(&key.tokens), sizeof(key.tokens)});
  return mix_bits(of_tokens + key.parent) ^ hash(key.salt);
}

std::optional<PageId> PrefixTree::find(PageId parent, PageTokens tokens,
                                       std::string_view salt) const {
  const auto found = pages_.find(Key(parent, tokens, salt));
  if (found == pages_.end()) return std::nullopt;
  return found->second;
}

PageId PrefixTree::insert(PageId parent, PageTokens tokens, std::string_view salt, PageId page) {
  const auto [entry, inserted] = pages_.try_emplace(Key(parent, tokens, salt), page);
  if (inserted) {
    nodes_[page].key = &entry->first;
    if (parent >= 0) ++nodes_[parent].children;
  }
  return entry->second;
}

void PrefixTree::erase(PageId page) {
  Node& node = nodes_[page];
  if (node.children > 0) throw Error("cache page {} was evicted before its children", page);
  if (node.key->parent >= 0) --nodes_[node.key->parent].children;
  pages_.erase(pages_.find(*node.key));
  node.key = nullptr;
}

}  // namespace warploom
