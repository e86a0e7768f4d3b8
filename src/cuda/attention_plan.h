// Cuts a step's attention into items, once for all layers. No choice here changes a bit of the
// result.
#pragma once

#include <span>
#include <vector>

#include "cuda/kernels/device_step.h"

namespace warploom::cuda {

// Segments, over all of a step's tokens, that may be computed apart and merged.
inline constexpr int kMaxParts = 2048;

struct AttentionShape {
  int group;  // Query heads for each KV head.
  int kv_heads;
  int decode_blocks;
  size_t page_bytes;  // In one layer.
};

// There are at most as many items as the step's rows plus kMaxParts.
class AttentionPlan {
 public:
  void replace(const Step& step, const AttentionShape& shape);

  std::span<const AttentionItem> decode() const { return decode_; }
  std::span<const AttentionItem> prefill() const { return prefill_; }
  // No row reads a key that another row of the step stores.
  bool decodes_alone() const { return decodes_alone_; }

 private:
  void plan_decode(const Step& step, const AttentionShape& shape);
  void plan_prefill(const Step& step, const AttentionShape& shape);
  bool shares_a_page_as_it_fills(const Step& step);

  std::vector<AttentionItem> decode_;
  std::vector<AttentionItem> prefill_;
  bool decodes_alone_ = false;
  std::vector<bool> filling_;  // By page; all false between calls.
};

}  // namespace warploom::cuda
