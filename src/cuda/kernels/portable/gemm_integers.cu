#include "cuda/kernels/portable/gemm.cuh"

namespace warploom::cuda::portable {

WARPLOOM_PORTABLE_TILES(WL_PORTABLE_GEMMS, int4, Format::kInt4)
WARPLOOM_PORTABLE_INT4_TILES(WL_PORTABLE_GEMMS, int4, Format::kInt4)
WARPLOOM_PORTABLE_TILES(WL_PORTABLE_GEMMS, int8, Format::kInt8)

}  // namespace warploom::cuda::portable
