// The functions of warploom.ops, by their names there.
#pragma once

#include "cuda/ops/call.h"

namespace warploom::cuda::ops {

#define WARPLOOM_OPS(X)      \
  X(gemm)                    \
  X(grouped_gemm_contiguous) \
  X(grouped_gemm_masked)     \
  X(kv_cache)                \
  X(latent_decode)           \
  X(layer_norm)              \
  X(paged_attention)         \
  X(quantize)                \
  X(rms_norm)                \
  X(rope)                    \
  X(sample)

#define WARPLOOM_DECLARE(name) void name(Call& call);
WARPLOOM_OPS(WARPLOOM_DECLARE)
#undef WARPLOOM_DECLARE

}  // namespace warploom::cuda::ops
