#pragma once

#include <span>
#include <vector>

#include "backend/step.h"
#include "cache/prefix_tree.h"

namespace warploom {

// Who uses which page of the KV cache. One page id serves all layers. A page is in use (it has
// references), idle (it has none, but is published and may be found again) or free.
//
// Whoever holds a published page also holds its ancestors, and releases them last. So a page always
// goes idle before its parent, and the longest idle page is a leaf of the prefix tree.
class PagePool {
 public:
  explicit PagePool(int pages);

  int in_use() const { return in_use_; }
  int available() const { return static_cast<int>(pages_.size()) - 1 - in_use_; }
  bool is_in_use(PageId page) const { return pages_[page].references > 0; }

  // Takes the last page freed, as on a CPU only touched pages are resident, or else evicts the
  // longest idle one. Needs available() > 0.
  PageId allocate();
  void retain(PageId page);
  // Takes pages in the order of their positions.
  void release(std::span<const PageId> pages);

  // Sets `pages` to the longest run of published pages that `tokens` begins with. Retains none.
  void match(std::span<const TokenId> tokens, std::vector<PageId>& pages) const;
  // Offers a page that is never written again. Returns it, or an equal one that was published
  // first; the caller must then hold that one instead before it publishes a child.
  PageId publish(PageId parent, PageTokens tokens, PageId page) {
    return tree_.insert(parent, tokens, page);
  }

 private:
  struct Page {
    int references = 0;
    PageId older = 0;  // Idle pages form a ring through the extra last element of pages_.
    PageId newer = 0;
  };

  PageId ring() const { return static_cast<PageId>(pages_.size()) - 1; }
  void link_idle(PageId page);
  void unlink_idle(PageId page);

  std::vector<Page> pages_;
  std::vector<PageId> free_;  // A stack.
  PrefixTree tree_;
  int in_use_ = 0;
};

}  // namespace warploom
