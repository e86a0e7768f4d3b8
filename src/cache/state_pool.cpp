#include "cache/state_pool.h"

#include "base/error.h"

namespace warploom {

StateId StatePool::allocate() {
  if (available() == 0) throw Error("a state was taken from an empty pool");
  if (free_.empty()) {
    if (touched_ < size() && std::ssize(idle_) <= idle_budget_) {
      free_.push_back(touched_++);
    } else {
      forget(states_[idle_.front()].page);
    }
  }
  const StateId state = free_.back();
  free_.pop_back();
  states_[state].references = 1;
  ++in_use_;
  return state;
}

StateId StatePool::retain(StateId state) {
  if (state == kNoState || states_[state].references++ > 0) return state;
  idle_.erase(states_[state].place);
  ++in_use_;
  return state;
}

void StatePool::release(StateId state) {
  if (state == kNoState || --states_[state].references > 0) return;
  --in_use_;
  if (states_[state].page == kUntied) return free_.push_back(state);
  states_[state].place = idle_.insert(idle_.end(), state);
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
  if (snapshots_.try_emplace(page, state).second) states_[state].page = page;
}

void StatePool::forget(PageId page) {
  const auto snapshot = snapshots_.extract(page);
  if (!snapshot) return;
  State& state = states_[snapshot.mapped()];
  state.page = kUntied;
  if (state.references > 0) return;
  idle_.erase(state.place);
  free_.push_back(snapshot.mapped());
}

}  // namespace warploom
