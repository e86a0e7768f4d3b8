#include "cache/page_pool.h"

#include <utility>

#include "base/error.h"

namespace warploom {

PagePool::PagePool(int pages, int idle_budget, StatePool states)
    : pages_(pages + 1), tree_(pages), states_(std::move(states)), idle_budget_(idle_budget) {
  free_.reserve(pages);
  pages_[ring()] = {.older = ring(), .newer = ring()};
}

PageId PagePool::allocate() {
  if (available() == 0) throw Error("a cache page was taken from an empty pool");
  PageId page = 0;
  if (!free_.empty()) {
    page = free_.back();
    free_.pop_back();
  } else if (const int idle = touched_ - in_use_; touched_ < ring() && idle <= idle_budget_) {
    page = touched_++;
  } else {
    page = pages_[ring()].newer;
    unlink_idle(page);
    tree_.erase(page);
    states_.forget(page);
  }
  pages_[page].references = 1;
  ++in_use_;
  return page;
}

void PagePool::retain(PageId page) {
  if (pages_[page].references++ > 0) return;
  unlink_idle(page);
  ++in_use_;
}

void PagePool::release(std::span<const PageId> pages) {
  for (auto page = pages.rbegin(); page != pages.rend(); ++page) {
    if (--pages_[*page].references > 0) continue;
    --in_use_;
    if (tree_.contains(*page)) {
      link_idle(*page);
    } else {
      free_.push_back(*page);
    }
  }
}

void PagePool::match(const Prefix& prefix, std::vector<PageId>& pages) const {
  pages.clear();
  for (int index = 0; index < std::ssize(prefix.tokens) / kPageTokens; ++index) {
    const auto page = tree_.find(pages.empty() ? kRootPage : pages.back(), prefix, index);
    if (!page) return;
    pages.push_back(*page);
  }
}

void PagePool::link_idle(PageId page) {
  const PageId newest = pages_[ring()].older;
  pages_[page].older = newest;
  pages_[page].newer = ring();
  pages_[newest].newer = page;
  pages_[ring()].older = page;
}

void PagePool::unlink_idle(PageId page) {
  const Page& links = pages_[page];
  pages_[links.older].newer = links.newer;
  pages_[links.newer].older = links.older;
}

}  // namespace warploom
