// The functions of warploom.ops, by their names there, and the steps of its Buffer.
#pragma once

#include "cuda/ops/call.h"

namespace warploom::cuda::ops {

#define WARPLOOM_OPS(X)      \
  X(all_gather_gemm)         \
  X(await_meeting)           \
  X(close_arena)             \
  X(combine)                 \
  X(dispatch)                \
  X(gemm)                    \
  X(gemm_reduce_scatter)     \
  X(grouped_gemm_contiguous) \
  X(grouped_gemm_masked)     \
  X(kv_cache)                \
  X(latent_decode)           \
  X(layer_norm)              \
  X(map_arena)               \
  X(meet)                    \
  X(open_arena)              \
  X(paged_attention)         \
  X(quantize)                \
  X(rms_norm)                \
  X(rope)                    \
  X(sample)                  \
  X(send_back)               \
  X(unmap_arena)

#define WARPLOOM_DECLARE(name) void name(Call& call);
WARPLOOM_OPS(WARPLOOM_DECLARE)
#undef WARPLOOM_DECLARE

}  // namespace warploom::cuda::ops
