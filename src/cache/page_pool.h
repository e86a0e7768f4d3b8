#pragma once

#include <span>
#include <vector>

#include "backend/step.h"
#include "cache/id_pool.h"
#include "cache/prefix_tree.h"
#include "cache/state_pool.h"

namespace warploom {

// Who uses which page of the KV cache. One page id serves all layers. A published page stays idle
// after its last reference, and may be found again.
//
// Whoever holds a published page also holds its ancestors, and releases them last. So a page always
// goes idle before its parent, and the longest idle page is a leaf of the prefix tree.
class PagePool {
 public:
  explicit PagePool(int pages, int idle_budget = kUnlimitedIdle, StatePool states = {});

  // A page that is evicted takes its snapshot along.
  StatePool& states() { return states_; }
  const StatePool& states() const { return states_; }

  int in_use() const { return ids_.in_use(); }
  int available() const { return ids_.available(); }
  bool is_in_use(PageId page) const { return ids_.references(page) > 0; }
  bool is_shared(PageId page) const { return ids_.references(page) > 1; }

  PageId allocate();  // May evict the longest idle page. Needs available() > 0.
  void retain(PageId page) { ids_.retain(page); }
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
  IdPool ids_;
  PrefixTree tree_;
  StatePool states_;
};

}  // namespace warploom
