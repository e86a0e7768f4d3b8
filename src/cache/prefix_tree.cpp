#include "cache/prefix_tree.h"

#include <algorithm>
#include <string_view>

#include "base/error.h"
#include "base/math.h"

namespace warploom {

PrefixTree::Key::Key(PageId parent_page, const Prefix& prefix, int index)
    : parent(parent_page),
      given_tokens(std::clamp(prefix.generated_from - index * kPageTokens, 0, kPageTokens)),
      adapter(prefix.adapter),
      salt(index == 0 ? prefix.salt : std::string_view()) {
  std::ranges::copy(prefix.tokens.subspan(size_t{kPageTokens} * index, kPageTokens),
                    tokens.begin());
}

size_t PrefixTree::KeyHash::operator()(const Key& key) const {
  const std::hash<std::string_view> hash;
  const size_t of_tokens = hash({reinterpret_cast<const char*>(&key.tokens), sizeof(key.tokens)});
  return mix_bits(mix_bits(of_tokens + key.parent) + key.adapter) ^ hash(key.salt);
}

std::optional<PageId> PrefixTree::find(PageId parent, const Prefix& prefix, int index) const {
  const auto found = pages_.find(Key(parent, prefix, index));
  if (found == pages_.end()) return std::nullopt;
  return found->second;
}

PageId PrefixTree::insert(PageId parent, const Prefix& prefix, int index, PageId page) {
  const auto [entry, inserted] = pages_.try_emplace(Key(parent, prefix, index), page);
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
