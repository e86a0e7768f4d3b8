#include "cache/prefix_tree.h"

#include <algorithm>
#include <string_view>
#include <type_traits>

#include "base/error.h"

namespace warploom {

PrefixTree::Key::Key(PageId parent_page, PageTokens page_tokens) : parent(parent_page) {
  std::ranges::copy(page_tokens, tokens.begin());
}

size_t PrefixTree::KeyHash::operator()(const Key& key) const {
  static_assert(std::has_unique_object_representations_v<Key>);
  return std::hash<std::string_view>()({reinterpret_cast<const char*>(&key), sizeof(key)});
}

std::optional<PageId> PrefixTree::find(PageId parent, PageTokens tokens) const {
  const auto found = pages_.find(Key(parent, tokens));
  if (found == pages_.end()) return std::nullopt;
  return found->second;
}

PageId PrefixTree::insert(PageId parent, PageTokens tokens, PageId page) {
  const auto [entry, inserted] = pages_.try_emplace(Key(parent, tokens), page);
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
