#include "cuda/attention_plan.h"

#include <algorithm>
#include <ranges>

#include "cuda/kernels/attention.h"

namespace warploom::cuda {
namespace {

// Prefill takes neighbouring sequences together while their K and V stay in the L2 cache.
constexpr size_t kBandBytes = size_t{18} << 20;

int tiles_of(const AttentionItem& item) {
  const int tiles = ceil_div(item.first_position + item.rows, kKeyTile);
  if (item.segment == kAllSegments) return tiles;
  return std::min(kSegmentTiles, tiles - item.segment * kSegmentTiles);
}

AttentionItem item_of(const StepSequence& sequence, int first, int most_rows) {
  return {sequence.first_row + first,
          std::min(most_rows, sequence.rows - first),
          sequence.first_position + first,
          sequence.first_page,
          kAllSegments,
          0};
}

}  // namespace

void AttentionPlan::replace(const Step& step, const AttentionShape& shape) {
  plan_decode(step, shape);
  plan_prefill(step, shape);
  decodes_alone_ = prefill_.empty() && !shares_a_page_as_it_fills(step);
}

// An item that is longer than a block's share of the work is split into its segments.
void AttentionPlan::plan_decode(const Step& step, const AttentionShape& shape) {
  decode_.clear();
  int64_t tiles = 0;
  for (const StepSequence& sequence : step.sequences) {
    if (sequence.rows == 1) tiles += tiles_of(decode_.emplace_back(item_of(sequence, 0, 1)));
  }

  const int ways = shape.kv_heads * ceil_div(shape.group, kDecodeHeads);
  const int64_t longest_whole =
      std::max<int64_t>(kSegmentTiles, tiles * ways / shape.decode_blocks);
  int parts = 0;
  for (size_t i = 0, whole = decode_.size(); i < whole; ++i) {
    const int segments = decode_[i].first_position / kSegmentTokens + 1;
    if (tiles_of(decode_[i]) <= longest_whole || parts + segments > kMaxParts) continue;
    decode_[i].segment = 0;
    decode_[i].first_part = parts;
    for (AttentionItem part = decode_[i]; ++part.segment < segments;) decode_.push_back(part);
    parts += segments;
  }
  std::ranges::sort(decode_, std::greater{}, tiles_of);
}

// Bands are sorted down and up in turn, so that neighbouring items are always about as long. They
// are listed from the last, which ends with its shortest.
void AttentionPlan::plan_prefill(const Step& step, const AttentionShape& shape) {
  prefill_.clear();
  const int item_rows = kQueryTile / shape.group;
  size_t band_start = 0;
  size_t band_bytes = 0;
  int direction = 1;
  const auto end_band = [&] {
    std::ranges::stable_sort(std::span(prefill_).subspan(band_start), {},
                             [&](const AttentionItem& item) { return direction * tiles_of(item); });
    band_start = prefill_.size();
    band_bytes = 0;
    direction = -direction;
  };
  for (const StepSequence& sequence : step.sequences | std::views::reverse) {
    if (sequence.rows == 1) continue;
    const size_t bytes =
        shape.page_bytes * ceil_div(sequence.first_position + sequence.rows, kPageTokens);
    if (band_bytes > 0 && band_bytes + bytes > kBandBytes) end_band();
    band_bytes += bytes;
    for (int row = 0; row < sequence.rows; row += item_rows) {
      prefill_.push_back(item_of(sequence, row, item_rows));
    }
  }
  end_band();
  std::ranges::reverse(prefill_);
}

// For a step of single rows. Only a full page can be shared.
bool AttentionPlan::shares_a_page_as_it_fills(const Step& step) {
  std::ptrdiff_t writers = 0;
  const auto mark = [&](bool filling) {
    for (const StepSequence& sequence : step.sequences) {
      if (sequence.first_position % kPageTokens != kPageTokens - 1) continue;
      const size_t page = step.pages[sequence.first_page + sequence.first_position / kPageTokens];
      filling_.resize(std::max(filling_.size(), page + 1));
      filling_[page] = filling;
      writers += filling ? 1 : 0;
    }
  };
  mark(true);
  const auto readers = std::ranges::count_if(
      step.pages, [&](size_t page) { return page < filling_.size() && filling_[page]; });
  mark(false);
  return readers > writers;
}

}  // namespace warploom::cuda
