#include "cuda/kernels/portable/gemm.cuh"

namespace warploom::cuda::portable {

WARPLOOM_PORTABLE_TILES(WL_PORTABLE_GEMMS, none, Format::kPlain)
WARPLOOM_PORTABLE_PLAIN_TILES(WL_PORTABLE_GEMMS, none, Format::kPlain)

}  // namespace warploom::cuda::portable
