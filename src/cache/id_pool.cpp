#include "cache/id_pool.h"

#include "base/error.h"

namespace warploom {

IdPool::IdPool(int size, int idle_budget) : entries_(size + 1), idle_budget_(idle_budget) {
  free_.reserve(size);
  entries_[ring()] = {.older = ring(), .newer = ring()};
}

IdPool::Taken IdPool::allocate() {
  if (available() == 0) throw Error("a page or a state was taken from an empty pool");
  Taken taken{};
  if (!free_.empty()) {
    taken.id = free_.back();
    free_.pop_back();
  } else if (const int idle = touched_ - in_use_; touched_ < size() && idle <= idle_budget_) {
    taken.id = touched_++;
  } else {
    taken = {.id = entries_[ring()].newer, .was_idle = true};
    unlink_idle(taken.id);
  }
  entries_[taken.id].references = 1;
  ++in_use_;
  return taken;
}

void IdPool::retain(Id id) {
  if (entries_[id].references++ > 0) return;
  unlink_idle(id);
  ++in_use_;
}

void IdPool::release(Id id, bool kept) {
  if (--entries_[id].references > 0) return;
  --in_use_;
  if (kept) {
    link_idle(id);
  } else {
    free_.push_back(id);
  }
}

void IdPool::free_idle(Id id) {
  unlink_idle(id);
  free_.push_back(id);
}

void IdPool::link_idle(Id id) {
  const Id newest = entries_[ring()].older;
  entries_[id].older = newest;
  entries_[id].newer = ring();
  entries_[newest].newer = id;
  entries_[ring()].older = id;
}

void IdPool::unlink_idle(Id id) {
  const Entry& links = entries_[id];
  entries_[links.older].newer = links.newer;
  entries_[links.newer].older = links.older;
}

}  // namespace warploom
