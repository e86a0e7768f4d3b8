#include "backend/whole_cache.h"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

namespace warploom {
namespace {

PageFormat with_heads(PageFormat format, int kv_heads) {
  format.kv_heads = kv_heads;
  return format;
}

}  // namespace

WholeCache::WholeCache(std::vector<std::unique_ptr<CachePort>> ports,
                       const Parallelism& parallelism, int layers, int kv_heads,
                       const std::string& contents)
    : ports_(std::move(ports)),
      parallelism_(parallelism),
      layers_(layers),
      format_(with_heads(ports_.front()->format(), kv_heads)),
      fingerprint_(fmt::format("{}, {} layers of {} bytes a page, laid out for {}", contents,
                               layers, page_bytes(), format_.name)) {}

WholeCache::Stage WholeCache::stage_of(int replica, int layer) const {
  const int stage = holder_of(layer, layers_, parallelism_.pipeline);
  return {std::span(ports_).subspan(parallelism_.rank_of(replica, stage, 0), parallelism_.tensor),
          share_of(layers_, parallelism_.pipeline, stage)};
}

bool WholeCache::has_passed(int replica, int64_t steps, int layer) {
  const Stage stage = stage_of(replica, layer);
  const int64_t before = (steps - 1) * stage.layers.count + layer - stage.layers.first;
  return std::ranges::all_of(stage.ports,
                             [&](const auto& port) { return port->passed_layers() > before; });
}

void WholeCache::copy(int replica, PageCopy::Way way, int layer, std::span<const PageId> pages,
                      std::byte* host) {
  const Stage stage = stage_of(replica, layer);
  int covered_heads = 0;
  for (int index = 0; index < parallelism_.tensor; ++index) {
    const Share heads = kv_heads_of(format_.kv_heads, parallelism_.tensor, index);
    const bool is_duplicate = std::exchange(covered_heads, heads.end()) == heads.end();
    if (is_duplicate && way == PageCopy::Way::kToHost) continue;
    stage.ports[index]->copy({way, layer - stage.layers.first, pages,
                              host + format_.part_bytes * heads.first, format_.run_bytes()});
  }
}

std::shared_ptr<std::byte> WholeCache::allocate_staging(size_t bytes) {
  return ports_.front()->allocate_staging(bytes);
}

}  // namespace warploom
