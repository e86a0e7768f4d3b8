// Copies of cache pages and their snapshots in host memory, with a prefix tree of their own.
#pragma once

#include <deque>
#include <optional>
#include <span>
#include <vector>

#include "backend/cache_port.h"
#include "cache/page_pool.h"
#include "scheduler/loan.h"

namespace warploom {

// A replica's moves must be made one after another, in their order.
struct PageMove {
  int replica = 0;
  PageCopy::Way way = PageCopy::Way::kToHost;
  std::vector<PageId> pages;
  std::vector<PageId> host_pages;  // One for each.
  std::vector<StateId> states;
  std::vector<StateId> host_states;  // Likewise.
};

// Pages are saved when their request ends, not when they are evicted, so that no allocation has to
// wait for a copy. A move holds its pages, and their ancestors, in both pools.
class HostTier {
 public:
  struct Destination {
    RequestId request = 0;
    std::span<const PageId> pages;
    int cached = 0;  // So many of them are right already.
    StateId state = kNoState;
  };

  HostTier(int replica, int pages, int states, PagePool& device_pool)
      : replica_(replica),
        pool_(pages, kUnlimitedIdle, StatePool(states)),
        device_pool_(device_pool) {}

  // `pages` are the first of `prefix`, and may be copied once so many `steps` have retired.
  void save(Prefix prefix, std::span<const PageId> pages, int64_t steps);
  // The host's pages that `prefix` begins with, as far as a sequence can go on from them.
  std::vector<PageId> find(const Prefix& prefix) const;
  void restore(std::span<const PageId> found, const Destination& to, int64_t steps);

  std::optional<PageMove> next_move(int64_t retired_steps);
  // Of the oldest. For a restore, it tells the request and the pages written.
  std::optional<LoanEnd> end_move();
  bool is_moving() const { return !holds_.empty(); }

 private:
  struct Hold {
    std::vector<PageId> pages;
    std::vector<PageId> host_pages;
    int first = 0;  // The pages before are only held.
    int64_t steps = 0;
    std::optional<RequestId> restores;
    std::vector<StateId> states;
    std::vector<StateId> host_states;
  };

  void save_snapshots(std::span<const PageId> pages, Hold& hold);

  int replica_;
  PagePool pool_;
  PagePool& device_pool_;
  std::deque<Hold> holds_;
  size_t started_ = 0;  // Of those.
};

}  // namespace warploom
