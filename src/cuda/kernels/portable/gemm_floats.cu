#include "cuda/kernels/portable/gemm.cuh"

namespace warploom::cuda::portable {

WARPLOOM_PORTABLE_TILES(WL_PORTABLE_GEMMS, fp8, (kLevel >= 89 ? Format::kFloat8 : Format::kWidened))
WARPLOOM_PORTABLE_TILES(WL_PORTABLE_GEMMS, mxfp4, Format::kMxFloat4)

}  // namespace warploom::cuda::portable
