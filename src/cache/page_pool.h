#pragma once

#include <limits>
#include <span>
#include <vector>

#include "backend/step.h"
#include "cache/prefix_tree.h"
#include "cache/state_pool.h"

namespace warploom {

inline constexpr int kUnlimitedPages = std::numeric_limits<int>::max();

// Who uses which page of the KV cache. One page id serves all layers. A page is in use (it has
// references), idle (it has none, but is published and may be found again) or free.
//
// Whoever holds a published page also holds its ancestors, and releases them last. So a page always
// goes idle before its parent, and the longest idle page is a leaf of the prefix tree.
class PagePool {
 public:
  // On a CPU a page is resident from its first use on. The pool touches no more pages than were
  // ever in use at once, plus `idle_budget`.
  explicit PagePool(int pages, int idle_budget = kUnlimitedPages, StatePool states = {});

  // A page that is evicted takes its snapshot along.
  StatePool& states() { return states_; }
  const StatePool& states() const { return states_; }

  int in_use() const { return in_use_; }
  int available() const { return static_cast<int>(pages_.size()) - 1 - in_use_; }
  bool is_in_use(PageId page) const { return pages_[page].references > 0; }
  bool is_shared(PageId page) const { return pages_[page].references > 1; }

  // Takes the last page freed; or else an untouched one, while the idle pages are within their
  // budget; or else evicts the longest idle one. Needs available() > 0.
  PageId allocate();
  void retain(PageId page);
  // Takes pages in the order of their positions.
  void release(std::span<const PageId> pages);

  // Sets `pages` to the longest run of published pages that `prefix` begins with. Retains none.
  void match(const Prefix& prefix, std::vector<PageId>& pages) const;
  // Offers the last of `pages`, which is never written again. They are the first of `prefix`.
  // Returns it, or an equal one that was published first; the caller must then hold that one
  // instead before it publishes a child.
  PageId publish(const Prefix& prefix, std::span<const PageId> pages) {
    const int index = static_cast<int>(pages.size()) - 1;
    return tree_.insert(index == 0 ? kRootPage : pages[index - 1], prefix, index, pages.back());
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
  std::vector<PageId> free_;  // A stack, of touched pages only.
  PrefixTree tree_;
  StatePool states_;
  int idle_budget_;
  int touched_ = 0;  // The pages from this id on have never been used.
  int in_use_ = 0;
};

}  // namespace warploom
