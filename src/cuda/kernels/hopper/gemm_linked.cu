#include "cuda/kernels/hopper/gemm.cuh"

namespace warploom::cuda {

#define WL_LINKED(name, T, scaling, stack, ...) \
  WL_GEMM_KERNEL(linked_##name, T, scaling, __VA_ARGS__, stack, true)
#define WL_PLAIN(...)                                                   \
  WL_LINKED(float16, float16, Scaling::kNone, Stack::kOne, __VA_ARGS__) \
  WL_LINKED(bfloat16, bfloat16, Scaling::kNone, Stack::kOne, __VA_ARGS__)
#define WL_FLOAT8(...)                                              \
  WL_LINKED(rows, Float8, Scaling::kRows, Stack::kOne, __VA_ARGS__) \
  WL_LINKED(blocks, Float8, Scaling::kBlocks, Stack::kOne, __VA_ARGS__)
#define WL_EXPERTS(...)                                                               \
  WL_LINKED(experts_float16, float16, Scaling::kNone, Stack::kExperts, __VA_ARGS__)   \
  WL_LINKED(experts_bfloat16, bfloat16, Scaling::kNone, Stack::kExperts, __VA_ARGS__) \
  WL_LINKED(experts_rows, Float8, Scaling::kRows, Stack::kExperts, __VA_ARGS__)       \
  WL_LINKED(experts_blocks, Float8, Scaling::kBlocks, Stack::kExperts, __VA_ARGS__)
#define WL_MX(...)                                                               \
  WL_LINKED(mx_float16, float16, Scaling::kNone, Stack::kMxExperts, __VA_ARGS__) \
  WL_LINKED(mx_bfloat16, bfloat16, Scaling::kNone, Stack::kMxExperts, __VA_ARGS__)
WARPLOOM_LINKED_TILES(WL_PLAIN)
WARPLOOM_LINKED_TILES(WL_FLOAT8)
WARPLOOM_LINKED_EXPERT_TILES(WL_EXPERTS)
WARPLOOM_LINKED_EXPERT_TILES_MX(WL_MX)

}  // namespace warploom::cuda
