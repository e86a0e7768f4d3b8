#include "cuda/kernels/hopper/gemm.cuh"

namespace warploom::cuda {

#define WL_BY_ROWS(...) WL_GEMM(rows, Float8, Scaling::kRows, __VA_ARGS__, Stack::kOne)
#define WL_BY_BLOCKS(...) WL_GEMM(blocks, Float8, Scaling::kBlocks, __VA_ARGS__, Stack::kOne)
WARPLOOM_GEMM_TILES_BY_ROWS(WL_BY_ROWS)
WARPLOOM_GEMM_TILES_BY_BLOCKS(WL_BY_BLOCKS)

}  // namespace warploom::cuda
