#include "engine/page_mover.h"

#include <algorithm>
#include <map>

#include "base/error.h"
#include "base/os.h"

namespace warploom {

int PageMover::pages_within(double gigabytes, const WholeCache& cache, int replicas) {
  const double page = static_cast<double>(cache.page_bytes()) * cache.layers() * replicas / 1e9;
  const double free = static_cast<double>(available_memory_bytes()) / 1e9;
  if (!(gigabytes >= page && gigabytes <= free)) {
    throw InputError(
        "--host-cache-gb is {}; set it between {:.3g}, which holds one page, and the {:.1f} GB "
        "that are free",
        gigabytes, page, free);
  }
  return static_cast<int>(std::min(gigabytes / page, 1e9));
}

PageMover::PageMover(WholeCache& cache, int replicas, int pages, Done done)
    : cache_(cache),
      pages_(pages),
      memory_(cache.allocate_staging(cache.page_bytes() * pages * cache.layers() * replicas)),
      done_(std::move(done)),
      thread_([this](const std::stop_token& stop) { run(stop); }) {}

void PageMover::start(PageMove move) {
  const std::scoped_lock lock(mutex_);
  moves_.push_back(std::move(move));
  has_moves_.notify_one();
}

void PageMover::run(const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  while (has_moves_.wait(lock, stop, [&] { return !moves_.empty(); }) && !stop.stop_requested()) {
    const PageMove move = std::move(moves_.front());
    moves_.pop_front();
    lock.unlock();
    std::exception_ptr failure;
    try {
      copy(move);
    } catch (const std::exception&) {
      failure = std::current_exception();
    }
    done_(move.replica, failure);
    lock.lock();
  }
}

// Each copy waits for the device, so pages that are neighbours on the host go together.
void PageMover::copy(const PageMove& move) {
  std::map<PageId, PageId> by_host_page;
  for (size_t i = 0; i < move.pages.size(); ++i) by_host_page[move.host_pages[i]] = move.pages[i];
  for (auto next = by_host_page.begin(); next != by_host_page.end();) {
    const PageId first = next->first;
    std::vector<PageId> run;
    for (; next != by_host_page.end() && next->first == first + std::ssize(run); ++next) {
      run.push_back(next->second);
    }
    for (int layer = 0; layer < cache_.layers(); ++layer) {
      const size_t place = pages_ * (move.replica * cache_.layers() + layer) + first;
      cache_.copy(move.replica, move.way, layer, run, memory_.get() + place * cache_.page_bytes());
    }
  }
}

}  // namespace warploom
