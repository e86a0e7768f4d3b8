#pragma once

#include <condition_variable>
#include <deque>
#include <exception>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>

#include "backend/whole_cache.h"
#include "scheduler/host_tier.h"

namespace warploom {

// The host tier's memory, and the thread that copies pages to and from it while steps run.
class PageMover {
 public:
  using Done = std::function<void(int replica, std::exception_ptr failure)>;

  // For each replica. Throws InputError if that is no page, or more memory than is free.
  static int pages_within(double gigabytes, const WholeCache& cache, int replicas);

  // `done` is called on that thread after each move. The cache must outlive it.
  PageMover(WholeCache& cache, int replicas, int pages, Done done);

  void start(PageMove move);

 private:
  void run(const std::stop_token& stop);
  void copy(const PageMove& move);

  WholeCache& cache_;
  size_t pages_;
  std::shared_ptr<std::byte> memory_;  // [replicas, layers, pages, page bytes]
  Done done_;
  std::mutex mutex_;
  std::condition_variable_any has_moves_;
  std::deque<PageMove> moves_;
  std::jthread thread_;
};

}  // namespace warploom
