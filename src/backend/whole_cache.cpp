#include "backend/whole_cache.h"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

namespace warploom {

WholeCache::WholeCache(std::vector<std::unique_ptr<CachePort>> ports,
                       const Parallelism& parallelism, std::span<const int> kv_heads,
                       const std::string& contents)
    : ports_(std::move(ports)), parallelism_(parallelism) {
  for (int stage = 0; stage < parallelism.pipeline; ++stage) {
    const std::vector<PageFormat> formats = ports_of(0, stage).front()->formats();
    const Share own{layers(), static_cast<int>(formats.size())};
    for (PageFormat format : formats) {
      format.kv_heads = kv_heads[layers_.size()];
      page_bytes_ = std::max(page_bytes_, format.run_bytes() * format.parts);
      layers_.push_back({stage, own, std::move(format)});
    }
  }
  fingerprint_ = fmt::format("{}, {} layers of {} bytes a page, laid out for {}", contents,
                             layers(), page_bytes_, layers_.front().format.name);
}

std::span<const std::unique_ptr<CachePort>> WholeCache::ports_of(int replica, int stage) const {
  return std::span(ports_).subspan(parallelism_.rank_of(replica, stage, 0), parallelism_.tensor);
}

bool WholeCache::has_passed(int replica, int64_t steps, int layer) {
  const auto& [stage, of_stage, format] = layers_[layer];
  const int64_t before = (steps - 1) * of_stage.count + layer - of_stage.first;
  return std::ranges::all_of(ports_of(replica, stage),
                             [&](const auto& port) { return port->passed_layers() > before; });
}

void WholeCache::copy(int replica, PageCopy::Way way, int layer, std::span<const PageId> pages,
                      std::byte* host) {
  const auto& [stage, of_stage, format] = layers_[layer];
  int covered_heads = 0;
  for (int index = 0; index < parallelism_.tensor; ++index) {
    const Share heads = kv_heads_of(format.kv_heads, parallelism_.tensor, index);
    const bool is_duplicate = std::exchange(covered_heads, heads.end()) == heads.end();
    if (is_duplicate && way == PageCopy::Way::kToHost) continue;
    ports_of(replica, stage)[index]->copy({way, layer - of_stage.first, pages,
                                           host + format.part_bytes * heads.first,
                                           page_bytes_ / format.parts});
  }
}

std::shared_ptr<std::byte> WholeCache::allocate_staging(size_t bytes) {
  return ports_.front()->allocate_staging(bytes);
}

}  // namespace warploom
