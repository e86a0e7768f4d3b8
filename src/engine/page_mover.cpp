#include "engine/page_mover.h"

#include <algorithm>
#include <map>

#include "base/error.h"
#include "base/os.h"

namespace warploom {

// States get half, and at least one.
HostSizes PageMover::sizes_within(double gigabytes, const Caches& caches, int replicas) {
  const auto size_of_one = [&](const WholeCache& cache) {
    return static_cast<double>(cache.page_bytes()) * cache.layers() * replicas / 1e9;
  };
  const double page = size_of_one(caches.pages);
  const double state = caches.states ? size_of_one(*caches.states) : 0;
  const double free = static_cast<double>(available_memory_bytes()) / 1e9;
  if (!(gigabytes >= page + state && gigabytes <= free)) {
    throw InputError(
        "--host-cache-gb is {}; set it between {:.3g}, which holds one page{}, and the {:.1f} GB "
        "that are free",
        gigabytes, page + state, caches.states ? " and its state" : "", free);
  }
  const auto count = [](double ratio) { return static_cast<int>(std::clamp(ratio, 1.0, 1e9)); };
  const int states = caches.states ? count(std::min(gigabytes / 2, gigabytes - page) / state) : 0;
  return {count((gigabytes - states * state) / page), states};
}

PageMover::Store::Store(WholeCache& whole, int replicas, int count)
    : cache(whole),
      size(count),
      memory(cache.allocate_staging(cache.page_bytes() * size * cache.layers() * replicas)) {}

PageMover::PageMover(Caches& caches, int replicas, HostSizes sizes, Done done)
    : pages_(caches.pages, replicas, sizes.pages),
      states_(caches.states ? std::make_optional<Store>(*caches.states, replicas, sizes.states)
                            : std::nullopt),
      done_(std::move(done)) {
  worker_.add([this] { run(); });
}

void PageMover::start(PageMove move) {
  const std::scoped_lock lock(worker_.mutex());
  moves_.push_back(std::move(move));
  worker_.wake();
}

void PageMover::run() {
  std::unique_lock lock(worker_.mutex());
  while (worker_.wait(lock, [&] { return !moves_.empty(); })) {
    const PageMove move = std::move(moves_.front());
    moves_.pop_front();
    lock.unlock();
    std::exception_ptr failure;
    try {
      pages_.copy(move, move.pages, move.host_pages);
      if (states_) states_->copy(move, move.states, move.host_states);
    } catch (const std::exception&) {
      failure = std::current_exception();
    }
    done_(move.replica, failure);
    lock.lock();
  }
}

// Each copy waits for the device, so pages that are neighbours on the host go together.
void PageMover::Store::copy(const PageMove& move, std::span<const PageId> pages,
                            std::span<const PageId> host_pages) const {
  std::map<PageId, PageId> by_host_page;
  for (size_t i = 0; i < pages.size(); ++i) by_host_page[host_pages[i]] = pages[i];
  for (auto next = by_host_page.begin(); next != by_host_page.end();) {
    const PageId first = next->first;
    std::vector<PageId> run;
    for (; next != by_host_page.end() && next->first == first + std::ssize(run); ++next) {
      run.push_back(next->second);
    }
    for (int layer = 0; layer < cache.layers(); ++layer) {
      const size_t place = size * (move.replica * cache.layers() + layer) + first;
      cache.copy(move.replica, move.way, layer, run, memory.get() + place * cache.page_bytes());
    }
  }
}

}  // namespace warploom
