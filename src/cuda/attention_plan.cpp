#include "cuda/attention_plan.h"

#include <algorithm>

#include "cuda/kernels/attention.h"

namespace warploom::cuda {
namespace {

// An item that is this small a part of a multiprocessor's load cannot unbalance the grid much.
constexpr int kItemsPerShare = 3;

int tiles_of(const AttentionItem& item) {
  const int tiles = ceil_div(item.first_position + item.rows, kKeyTile);
  if (item.segment == kAllSegments) return tiles;
  return std::min(kSegmentTiles, tiles - item.segment * kSegmentTiles);
}

}  // namespace

void plan_attention(const Step& step, const AttentionShape& shape,
                    std::vector<AttentionItem>& items) {
  items.clear();
  const int item_rows = kQueryTile / shape.group;
  int64_t tiles = 0;
  for (const StepSequence& sequence : step.sequences) {
    for (int row = 0; row < sequence.rows; row += item_rows) {
      items.push_back({sequence.first_row + row, std::min(item_rows, sequence.rows - row),
                       sequence.first_position + row, sequence.first_page, kAllSegments, 0});
      tiles += tiles_of(items.back());
    }
  }

  const int64_t share = tiles * shape.kv_heads / shape.multiprocessors;
  const int64_t longest_whole = std::max<int64_t>(kSegmentTiles, share / kItemsPerShare);
  int parts = 0;
  for (size_t i = 0, whole = items.size(); i < whole; ++i) {
    const int segments = items[i].first_position / kSegmentTokens + 1;
    if (items[i].rows > 1 || tiles_of(items[i]) <= longest_whole || parts + segments > kMaxParts) {
      continue;
    }
    items[i].segment = 0;
    items[i].first_part = parts;
    for (AttentionItem part = items[i]; ++part.segment < segments;) items.push_back(part);
    parts += segments;
  }
  std::ranges::sort(items, std::greater{}, tiles_of);
}

}  // namespace warploom::cuda
