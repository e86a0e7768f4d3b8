#pragma once

#include <deque>
#include <exception>
#include <functional>
#include <memory>
#include <optional>
#include <span>

#include "base/workers.h"
#include "cache/caches.h"
#include "scheduler/host_tier.h"

namespace warploom {

struct HostSizes {
  int pages = 0;
  int states = 0;
};

// The host tier's memory, and the thread that copies pages to and from it while steps run.
class PageMover {
 public:
  using Done = std::function<void(int replica, std::exception_ptr failure)>;

  // For each replica. Throws InputError if that is no prefix, or more memory than is free.
  static HostSizes sizes_within(double gigabytes, const Caches& caches, int replicas);

  // `done` is called on that thread after each move. The cache must outlive it.
  PageMover(Caches& caches, int replicas, HostSizes sizes, Done done);

  void start(PageMove move);

 private:
  // Of pages, or of states.
  struct Store {
    Store(WholeCache& whole, int replicas, int count);
    void copy(const PageMove& move, std::span<const PageId> pages,
              std::span<const PageId> host_pages) const;

    WholeCache& cache;
    size_t size;
    std::shared_ptr<std::byte> memory;  // [replicas, layers, size, page bytes]
  };

  void run();

  Store pages_;
  std::optional<Store> states_;
  Done done_;
  std::deque<PageMove> moves_;
  Workers worker_;
};

}  // namespace warploom
