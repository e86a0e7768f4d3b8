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
void HostTier::save(const Prefix& prefix, std::span<const PageId> pages, int64_t steps) {
  std::vector<PageId> found;
  pool_.match(prefix, found);
  std::vector<PageId> held = retained(pool_, found);
  while (held.size() < pages.size() && pool_.available() > 0) {
    held.push_back(pool_.allocate());
    pool_.publish(prefix, held);
  }
  if (held.size() == found.size()) return pool_.release(held);  // Now the last to be evicted.
  std::vector<PageId> read = retained(device_pool_, pages.first(held.size()));
  holds_.push_back({std::move(read), std::move(held), static_cast<int>(found.size()), steps, {}});
}

bool HostTier::restore(const Prefix& prefix, std::span<const PageId> pages, int cached,
                       int64_t steps, RequestId request) {
  std::vector<PageId> found;
  pool_.match(prefix, found);
  if (std::ssize(found) <= cached) return false;
  holds_.push_back({retained(device_pool_, pages.first(found.size())), retained(pool_, found),
                    cached, steps, request});
  return true;
}

std::optional<PageMove> HostTier::next_move(int64_t retired_steps) {
  if (started_ == holds_.size() || holds_[started_].steps > retired_steps) return std::nullopt;
  const Hold& hold = holds_[started_++];
  return PageMove{replica_,
                  hold.restores ? PageCopy::Way::kToCache : PageCopy::Way::kToHost,
                  {hold.pages.begin() + hold.first, hold.pages.end()},
                  {hold.host_pages.begin() + hold.first, hold.host_pages.end()}};
}

std::optional<LoanEnd> HostTier::end_move() {
  const Hold hold = std::move(holds_.front());
  holds_.pop_front();
  --started_;
  pool_.release(hold.host_pages);
  device_pool_.release(hold.pages);
  if (!hold.restores) return std::nullopt;
  return LoanEnd{replica_, *hold.restores, static_cast<int>(hold.pages.size()) - hold.first};
}

}  // namespace warploom
