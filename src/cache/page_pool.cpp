#include "cache/page_pool.h"

#include <utility>

namespace warploom {

PagePool::PagePool(int pages, int idle_budget, StatePool states)
    : ids_(pages, idle_budget), tree_(pages), states_(std::move(states)) {}

PageId PagePool::allocate() {
  const auto [page, was_idle] = ids_.allocate();
  if (was_idle) {
    tree_.erase(page);
    states_.forget(page);
  }
  return page;
}

void PagePool::release(std::span<const PageId> pages) {
  for (auto page = pages.rbegin(); page != pages.rend(); ++page) {
    ids_.release(*page, tree_.contains(*page));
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

}  // namespace warploom
