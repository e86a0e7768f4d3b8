// The caches of all ranks as one, with every layer and head. Its pages on the host are therefore
// the same however the model is spread.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "backend/cache_port.h"
#include "backend/parallel.h"

namespace warploom {

// One thread at a time uses it.
class WholeCache {
 public:
  // `ports` has one for each rank, and `kv_heads` one for each of the model's layers. `contents`
  // tells what else decides a page's bytes than its tokens and its format.
  WholeCache(std::vector<std::unique_ptr<CachePort>> ports, const Parallelism& parallelism,
             std::span<const int> kv_heads, const std::string& contents);

  // A line of text. Caches may exchange pages if theirs are equal.
  const std::string& fingerprint() const { return fingerprint_; }
  int layers() const { return static_cast<int>(layers_.size()); }
  // Of the largest layer. The others leave some of that unused.
  size_t page_bytes() const { return page_bytes_; }

  // Whether the replica's first `steps` steps have done with this layer and those before it.
  bool has_passed(int replica, int64_t steps, int layer);
  // As in CachePort. The pages lie densely at `host`.
  void copy(int replica, PageCopy::Way way, int layer, std::span<const PageId> pages,
            std::byte* host);
  std::shared_ptr<std::byte> allocate_staging(size_t bytes);

 private:
  struct Layer {
    int stage = 0;
    Share of_stage;     // The layers that it has.
    PageFormat format;  // With all heads.
  };
  std::span<const std::unique_ptr<CachePort>> ports_of(int replica, int stage) const;

  std::vector<std::unique_ptr<CachePort>> ports_;
  Parallelism parallelism_;
  std::vector<Layer> layers_;
  size_t page_bytes_ = 0;
  std::string fingerprint_;
};

}  // namespace warploom
