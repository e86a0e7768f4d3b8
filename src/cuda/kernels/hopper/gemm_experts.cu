#include "cuda/kernels/hopper/gemm.cuh"

namespace warploom::cuda {

#define WL_PLAIN(...)                                                             \
  WL_GEMM(experts_float16, float16, Scaling::kNone, __VA_ARGS__, Stack::kExperts) \
  WL_GEMM(experts_bfloat16, bfloat16, Scaling::kNone, __VA_ARGS__, Stack::kExperts)
#define WL_MX(...)                                                             \
  WL_GEMM(mx_float16, float16, Scaling::kNone, __VA_ARGS__, Stack::kMxExperts) \
  WL_GEMM(mx_bfloat16, bfloat16, Scaling::kNone, __VA_ARGS__, Stack::kMxExperts)
#define WL_BY_ROWS(...) WL_GEMM(experts_rows, Float8, Scaling::kRows, __VA_ARGS__, Stack::kExperts)
#define WL_BY_BLOCKS(...) \
  WL_GEMM(experts_blocks, Float8, Scaling::kBlocks, __VA_ARGS__, Stack::kExperts)
WARPLOOM_EXPERT_TILES(WL_PLAIN)
WARPLOOM_EXPERT_TILES_MX(WL_MX)
WARPLOOM_EXPERT_TILES_BY_ROWS(WL_BY_ROWS)
WARPLOOM_EXPERT_TILES_BY_BLOCKS(WL_BY_BLOCKS)

}  // namespace warploom::cuda
