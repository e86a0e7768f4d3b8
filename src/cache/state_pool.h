#pragma once

#include <limits>
#include <list>
#include <span>
#include <unordered_map>
#include <vector>

#include "backend/step.h"

namespace warploom {

inline constexpr int kUnlimitedStates = std::numeric_limits<int>::max();

// Who uses which state of the recurrent layers. One that is tied to a published page is a snapshot
// of that page's end, and is never written again. A state is in use (it has references), idle (a
// snapshot without any) or free.
class StatePool {
 public:
  StatePool() = default;
  // It touches no more states than were ever in use at once, plus `idle_budget`.
  explicit StatePool(int states, int idle_budget = kUnlimitedStates)
      : states_(states), idle_budget_(idle_budget) {}

  int size() const { return static_cast<int>(states_.size()); }
  int in_use() const { return in_use_; }
  int available() const { return size() - in_use_; }
  bool is_idle(StateId state) const { return state != kNoState && states_[state].references == 0; }

  // In PagePool's order, so it may evict the longest idle snapshot. Needs available() > 0.
  StateId allocate();
  // Both take kNoState too.
  StateId retain(StateId state);
  void release(StateId state);

  StateId snapshot_of(PageId page) const;  // Or kNoState.
  // How many of `pages` there are up to the last that has a snapshot. Without states: all.
  int resumable(std::span<const PageId> pages) const;
  // Unless the page has a snapshot already. The state is in use.
  void tie(PageId page, StateId state);
  void forget(PageId page);  // Its snapshot, if it has one.

 private:
  static constexpr PageId kUntied = -1;

  struct State {
    int references = 0;
    PageId page = kUntied;
    std::list<StateId>::iterator place;  // In idle_.
  };

  std::vector<State> states_;
  std::unordered_map<PageId, StateId> snapshots_;
  std::list<StateId> idle_;    // The oldest first.
  std::vector<StateId> free_;  // A stack, of touched states only.
  int idle_budget_ = 0;
  int touched_ = 0;
  int in_use_ = 0;
};

}  // namespace warploom
