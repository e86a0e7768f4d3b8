// Cuts a step's attention into items, once for all layers. No choice here changes a bit of the
// result.
#pragma once

#include <vector>

#include "cuda/kernels/device_step.h"

namespace warploom::cuda {

// Segments, over all of a step's tokens, that may be computed apart and merged.
inline constexpr int kMaxParts = 2048;

struct AttentionShape {
  int group;  // Query heads for each KV head.
  int kv_heads;
  int multiprocessors;
};

// Replaces `items`, of which there are at most the step's rows plus kMaxParts.
void plan_attention(const Step& step, const AttentionShape& shape,
                    std::vector<AttentionItem>& items);

}  // namespace warploom::cuda
