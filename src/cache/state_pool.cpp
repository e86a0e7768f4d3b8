#include "cache/state_pool.h"

namespace warploom {

StateId StatePool::allocate() {
  const auto [state, was_idle] = ids_.allocate();
  if (was_idle) forget(pages_[state]);
  return state;
}

StateId StatePool::retain(StateId state) {
  if (state != kNoState) ids_.retain(state);
  return state;
}

void StatePool::release(StateId state) {
  if (state != kNoState) ids_.release(state, pages_[state] != kUntied);
}

StateId StatePool::snapshot_of(PageId page) const {
  const auto found = snapshots_.find(page);
  return found == snapshots_.end() ? kNoState : found->second;
}

int StatePool::resumable(std::span<const PageId> pages) const {
  auto count = static_cast<int>(pages.size());
  while (size() > 0 && count > 0 && !snapshots_.contains(pages[count - 1])) --count;
  return count;
}

void StatePool::tie(PageId page, StateId state) {
  if (snapshots_.try_emplace(page, state).second) pages_[state] = page;
}

void StatePool::forget(PageId page) {
  const auto snapshot = snapshots_.extract(page);
  if (!snapshot) return;
  const StateId state = snapshot.mapped();
  pages_[state] = kUntied;
  if (is_idle(state)) ids_.free_idle(state);
}

}  // namespace warploom
