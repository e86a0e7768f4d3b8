// How attention's rows become items. No choice here changes a bit of the result.
#pragma once

#include "cuda/kernels/latent.h"

namespace warploom::cuda {

constexpr int tiles_of(const AttentionItem& item) {
  return ceil_div(item.first_position + item.rows, kKeyTile);
}

struct ItemRule {
  int32_t item_rows;  // At most.
  int32_t segment_tiles = kSegmentTiles;
  int32_t ways = 0;    // How often each item is taken.
  int32_t shares = 0;  // Into which all work is divided. With none, no item is split.

  static constexpr ItemRule for_prefill(int group) { return {kQueryTile / group}; }
  static constexpr ItemRule for_decode(int group, int kv_heads, int blocks) {
    return {1, kSegmentTiles, kv_heads * ceil_div(group, kDecodeHeads), blocks};
  }
  // A multiprocessor has only one block here, so the work is cut finer, unless it is dealt.
  static constexpr ItemRule for_latents(int heads, int blocks) {
    return {std::max(1, kLatentQueryTile / heads), latent_segment_tiles(heads), latent_ways(heads),
            2 * blocks};
  }

  // A row that is longer than a share gets an item for each segment. Zero if it stays whole.
  constexpr int parts_of(const AttentionItem& item, int64_t all_tiles) const {
    const int tiles = tiles_of(item);
    const bool splits =
        item.rows == 1 && tiles > segment_tiles && int64_t{tiles} * shares > all_tiles * ways;
    return splits ? ceil_div(tiles, segment_tiles) : 0;
  }

  constexpr int tiles_in(const AttentionItem& item) const {
    if (item.segment == kAllSegments) return tiles_of(item);
    return std::min(item.segments * segment_tiles, tiles_of(item) - item.segment * segment_tiles);
  }
};

}  // namespace warploom::cuda
