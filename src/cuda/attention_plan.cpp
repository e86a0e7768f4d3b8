#include "cuda/attention_plan.h"

#include <algorithm>
#include <ranges>

#include "base/error.h"
#include "cuda/item_dealer.h"
#include "cuda/kernels/general.h"

namespace warploom::cuda {
namespace {

// Prefill takes neighbouring sequences together while their K and V stay in the L2 cache.
constexpr size_t kBandBytes = size_t{18} << 20;

// Appends items of up to `item_rows` for the sequence's rows [first, end). Returns their tiles.
int64_t add_items(std::vector<AttentionItem>& items, const StepSequence& sequence, int first,
                  int end, int item_rows) {
  int64_t tiles = 0;
  for (int row = first; row < end; row += item_rows) {
    items.push_back({sequence.first_row + row, std::min(item_rows, end - row),
                     sequence.first_position + row, sequence.first_page, kAllSegments, 0});
    tiles += tiles_of(items.back());
  }
  return tiles;
}

}  // namespace

// Several prompts' later chunks fit beside each other.
int context_tokens(const StepLimits& limits) {
  return round_up(std::max(limits.sequence_tokens, 4 * limits.rows), kPageTokens);
}

void AttentionPlan::replace(const Step& step, const AttentionShape& shape) {
  decode_.clear();
  prefill_.clear();
  split_.clear();
  if (shape.context_tokens > 0) {
    plan_absorbed(step, shape);
    plan_expanded(step, shape);
    decodes_alone_ = prefill_.empty() && step.tokens.size() == step.sequences.size();
  } else {
    plan_decode(step, shape);
    plan_prefill(step, shape);
    decodes_alone_ = prefill_.empty() && !shares_a_page_as_it_fills(step);
  }
}

void AttentionPlan::plan_decode(const Step& step, const AttentionShape& shape) {
  int64_t tiles = 0;
  for (const StepSequence& sequence : step.sequences) {
    if (sequence.rows == 1) tiles += add_items(decode_, sequence, 0, 1, 1);
  }
  auto rule = ItemRule::for_decode(shape.group, shape.kv_heads, shape.decode_blocks);
  rule.segment_tiles = GeneralTiling{shape.width}.segment_tiles();
  if (shape.width > 128) rule.ways = shape.kv_heads;  // A block takes the whole group.
  split_long_items(rule, tiles);
}

void AttentionPlan::plan_absorbed(const Step& step, const AttentionShape& shape) {
  const auto rule = ItemRule::for_latents(shape.group, shape.decode_blocks);
  generated_end_ = 0;
  for (const StepSequence& sequence : step.sequences) {
    add_items(decode_, sequence, sequence.prompt_rows, sequence.rows, rule.item_rows);
    if (sequence.prompt_rows < sequence.rows) generated_end_ = sequence.first_row + sequence.rows;
  }
  pooled_ = deal_items(rule, shape.decode_blocks / rule.ways, kMaxParts, decode_, split_);
}

void AttentionPlan::plan_expanded(const Step& step, const AttentionShape& shape) {
  context_.clear();
  for (const StepSequence& sequence : step.sequences) {
    if (sequence.prompt_rows == 0) continue;
    StepSequence expanded = sequence;
    expanded.first_page = static_cast<int>(context_.size());
    add_items(prefill_, expanded, 0, sequence.prompt_rows, kQueryTile);
    const int length = sequence.first_position + sequence.prompt_rows;
    for (int token = 0; token < length; token += kPageTokens) {
      context_.push_back({step.pages[sequence.first_page + token / kPageTokens],
                          std::min(kPageTokens, length - token)});
    }
  }
  if (std::ssize(context_) * kPageTokens > shape.context_tokens) {
    throw Error("a step's prompts are longer than {} tokens together", shape.context_tokens);
  }
  std::ranges::stable_sort(prefill_, std::greater{}, tiles_of);
}

// Gives each segment of a long row an item of its own, and lists the longest first.
void AttentionPlan::split_long_items(const ItemRule& rule, int64_t all_tiles) {
  int parts = 0;
  const std::ptrdiff_t rows = std::ssize(decode_);
  for (std::ptrdiff_t i = 0; i < rows; ++i) {
    const int segments = rule.parts_of(decode_[i], all_tiles);
    if (segments == 0 || parts + segments > kMaxParts) continue;
    decode_[i].segment = 0;
    decode_[i].first_part = parts;
    for (AttentionItem part = decode_[i]; ++part.segment < segments;) decode_.push_back(part);
    parts += segments;
  }
  split_.assign(decode_.begin(), decode_.begin() + rows);
  std::ranges::stable_sort(decode_, std::greater{},
                           [&](const AttentionItem& item) { return rule.tiles_in(item); });
}

// Bands are sorted down and up in turn, so that neighbouring items are always about as long. They
// are listed from the last, which ends with its shortest.
void AttentionPlan::plan_prefill(const Step& step, const AttentionShape& shape) {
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
    add_items(prefill_, sequence, 0, sequence.rows,
              GeneralTiling{shape.width}.query_rows() / shape.group);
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
