#include "scheduler/host_tier.h"

#include <utility>

namespace warploom {
namespace {

std::vector<PageId> retained(PagePool& pool, std::span<const PageId> pages) {
  for (const PageId page : pages) pool.retain(page);
  return {pages.begin(), pages.end()};
}

}  // namespace

// A page is published before it is written, as any move that reads it comes later.
void HostTier::save(Prefix prefix, std::span<const PageId> pages, int64_t steps) {
  pages = pages.first(device_pool_.states().resumable(pages));
  prefix.tokens = prefix.tokens.first(pages.size() * kPageTokens);
  std::vector<PageId> found;
  pool_.match(prefix, found);
  Hold hold{.host_pages = retained(pool_, found),
            .first = static_cast<int>(found.size()),
            .steps = steps};
  std::vector<PageId>& held = hold.host_pages;
  while (held.size() < pages.size() && pool_.available() > 0) {
    held.push_back(pool_.allocate());
    pool_.publish(prefix, held);
  }
  save_snapshots(pages, hold);
  if (held.size() == found.size() && hold.states.empty()) {
    return pool_.release(held);  // Now the last to be evicted.
  }
  hold.pages = retained(device_pool_, pages.first(held.size()));
  holds_.push_back(std::move(hold));
}

// The last first, as there may not be room for all.
void HostTier::save_snapshots(std::span<const PageId> pages, Hold& hold) {
  StatePool& host = pool_.states();
  for (size_t index = hold.host_pages.size(); index-- > 0;) {
    const StateId state = device_pool_.states().snapshot_of(pages[index]);
    if (state == kNoState) continue;
    if (const StateId copy = host.snapshot_of(hold.host_pages[index]); copy != kNoState) {
      host.release(host.retain(copy));
    } else if (host.available() > 0) {
      hold.states.push_back(device_pool_.states().retain(state));
      host.tie(hold.host_pages[index], hold.host_states.emplace_back(host.allocate()));
    }
  }
}

std::vector<PageId> HostTier::find(const Prefix& prefix) const {
  std::vector<PageId> found;
  pool_.match(prefix, found);
  found.resize(pool_.states().resumable(found));
  return found;
}

void HostTier::restore(std::span<const PageId> found, const Destination& to, int64_t steps) {
  Hold& hold =
      holds_.emplace_back(Hold{.pages = retained(device_pool_, to.pages.first(found.size())),
                               .host_pages = retained(pool_, found),
                               .first = to.cached,
                               .steps = steps,
                               .restores = to.request});
  if (to.state == kNoState) return;
  hold.states = {device_pool_.states().retain(to.state)};
  hold.host_states = {pool_.states().retain(pool_.states().snapshot_of(found.back()))};
}

std::optional<PageMove> HostTier::next_move(int64_t retired_steps) {
  if (started_ == holds_.size() || holds_[started_].steps > retired_steps) return std::nullopt;
  const Hold& hold = holds_[started_++];
  return PageMove{replica_,
                  hold.restores ? PageCopy::Way::kToCache : PageCopy::Way::kToHost,
                  {hold.pages.begin() + hold.first, hold.pages.end()},
                  {hold.host_pages.begin() + hold.first, hold.host_pages.end()},
                  hold.states,
                  hold.host_states};
}

std::optional<LoanEnd> HostTier::end_move() {
  const Hold hold = std::move(holds_.front());
  holds_.pop_front();
  --started_;
  pool_.release(hold.host_pages);
  device_pool_.release(hold.pages);
  for (const StateId state : hold.host_states) pool_.states().release(state);
  for (const StateId state : hold.states) device_pool_.states().release(state);
  if (!hold.restores) return std::nullopt;
  return LoanEnd{replica_, *hold.restores, static_cast<int>(hold.pages.size()) - hold.first};
}

}  // namespace warploom
