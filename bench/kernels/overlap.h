// One rank's products with their transfers, on the whole GPU. Its peers are only memory on the same
// GPU, behind a link that the couriers hold to NVLink's speed: an emulation.
#pragma once

#include "gemm.h"

namespace warploom::cuda {

struct OverlapSeconds {
  double product = 0;  // Alone, with the plan that one GPU picks.
  double unfused = 0;  // That, and the transfer in a kernel of its own.
  double fused = 0;
  double fused_without_limit = 0;  // On the link.

  double hidden() const { return (unfused - fused) / (unfused - product); }
  double slowdown() const { return fused_without_limit / product - 1; }
};

// It gathers if a norm or a dispatch writes its input, and else scatters. `top_k` is for experts.
OverlapSeconds time_overlap(const Projection& projection, Scaling scaling, int ranks, int tokens,
                            int top_k = 1);

}  // namespace warploom::cuda
