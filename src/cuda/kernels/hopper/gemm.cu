#include "cuda/kernels/hopper/gemm.cuh"

namespace warploom::cuda {

#define WL_GEMMS(...)                                                 \
  WL_GEMM(float16, float16, Scaling::kNone, __VA_ARGS__, Stack::kOne) \
  WL_GEMM(bfloat16, bfloat16, Scaling::kNone, __VA_ARGS__, Stack::kOne)
WARPLOOM_GEMM_TILES(WL_GEMMS)

}  // namespace warploom::cuda
