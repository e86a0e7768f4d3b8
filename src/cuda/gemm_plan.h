// Choosing a tile for a product. No choice here changes a bit of the result.
#pragma once

#include <vector>

#include "cuda/kernels/gemm.h"

namespace warploom::cuda {

// A multiprocessor's whole shared memory. With less, two blocks might share one while others idle.
inline constexpr int kGemmSharedBytes = 226 * 1024;

struct GemmShape {
  int max_rows;  // With experts, of a span.
  int weight_rows;
  int inputs;
  Scaling scaling;  // Of x.
  bool has_run_scales;
  bool writes_codes;
  int head_rows;
  Stack stack;
  // What is expected: in all, and for one expert. Both are 1 without experts.
  int spans;
  int expert_spans;
  bool linked = false;
  int spare_shared_bytes = 0;  // Of each multiprocessor, for a kernel that runs beside it.
};

// The fields are those of GemmParams.
struct GemmPlan {
  GemmTile tile;
  int x_rows;
  int x_sharers;
  int weight_sharers;
  int stages;

  int cluster() const { return x_sharers * weight_sharers; }
  int shared_bytes() const {
    return stages * tile.stage_bytes(x_rows) + 4 * tile.warpgroups * tile.warp_bytes();
  }
  int clusters_down(const GemmShape& shape) const {
    return ceil_div(shape.max_rows, 64 * tile.warpgroups * weight_sharers);
  }
  int clusters_for(const GemmShape& shape) const {
    return shape.spans * clusters_down(shape) * ceil_div(shape.weight_rows, tile.cols * x_sharers);
  }
  int tiles_for(const GemmShape& shape) const { return clusters_for(shape) * cluster(); }
};

// Every plan that can run the shape, and the one that we expect to be fastest.
std::vector<GemmPlan> gemm_plans(const GemmShape& shape);
GemmPlan plan_gemm(const GemmShape& shape, int multiprocessors);

}  // namespace warploom::cuda
