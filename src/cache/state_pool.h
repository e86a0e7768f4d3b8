#pragma once

#include <span>
#include <unordered_map>
#include <vector>

#include "backend/step.h"
#include "cache/id_pool.h"

namespace warploom {

// Who uses which state of the recurrent layers. One that is tied to a published page is a snapshot
// of that page's end, and is never written again. A snapshot stays idle after its last reference.
class StatePool {
 public:
  StatePool() : StatePool(0) {}
  explicit StatePool(int states, int idle_budget = kUnlimitedIdle)
      : ids_(states, idle_budget), pages_(states, kUntied) {}

  int size() const { return ids_.size(); }
  int in_use() const { return ids_.in_use(); }
  int available() const { return ids_.available(); }
  bool is_idle(StateId state) const { return state != kNoState && ids_.references(state) == 0; }

  StateId allocate();  // May evict the longest idle snapshot. Needs available() > 0.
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

  IdPool ids_;
  std::vector<PageId> pages_;  // Of each state.
  std::unordered_map<PageId, StateId> snapshots_;
};

}  // namespace warploom
