// Cuts a step's attention into items, once for all layers. No choice here changes a bit of the
// result.
#pragma once

#include <span>
#include <vector>

#include "cuda/kernels/item_rule.h"

namespace warploom::cuda {

// Segments, over all of a step's tokens, that may be computed apart and merged.
inline constexpr int kMaxParts = 2048;
inline constexpr int kMaxKvShapes = 2;  // In one model. Each has a plan.

struct AttentionShape {
  int group;  // Query heads for each KV head.
  int kv_heads;
  int decode_blocks;
  size_t page_bytes;       // In one layer.
  int context_tokens = 0;  // Only latent attention has any.
  int width = 0;           // Of a head in the cache, except in latent attention.
};

// The most tokens that latent attention expands in a step. Whole pages.
int context_tokens(const StepLimits& limits);

// What a graph is captured for.
struct GraphShape {
  bool decodes_alone;  // As in AttentionPlan.
  int rows;            // At most.

  auto operator<=>(const GraphShape&) const = default;
};

// There are at most as many items as the step's rows, plus twice kMaxParts, plus one for each
// block.
class AttentionPlan {
 public:
  void replace(const Step& step, const AttentionShape& shape);

  std::span<const AttentionItem> decode() const { return decode_; }
  std::span<const AttentionItem> prefill() const { return prefill_; }
  // These four are as in DeviceStep. `decode` ends with those that are pooled. In ordinary
  // attention, `split` also has the rows that stay whole.
  int pooled() const { return pooled_; }
  std::span<const AttentionItem> split() const { return split_; }
  std::span<const ContextPage> context() const { return context_; }
  int generated_end() const { return generated_end_; }
  // Every sequence has one row, which is for `decode`. Ordinary attention stores that row's key
  // itself, so there no other row may read it either.
  bool decodes_alone() const { return decodes_alone_; }

 private:
  void plan_decode(const Step& step, const AttentionShape& shape);
  void plan_prefill(const Step& step, const AttentionShape& shape);
  void plan_absorbed(const Step& step, const AttentionShape& shape);
  void plan_expanded(const Step& step, const AttentionShape& shape);
  void split_long_items(const ItemRule& rule, int64_t all_tiles);
  bool shares_a_page_as_it_fills(const Step& step);

  std::vector<AttentionItem> decode_;
  std::vector<AttentionItem> prefill_;
  std::vector<AttentionItem> split_;
  std::vector<ContextPage> context_;
  int pooled_ = 0;
  int generated_end_ = 0;
  bool decodes_alone_ = false;
  std::vector<bool> filling_;  // By page; all false between calls.
};

}  // namespace warploom::cuda
