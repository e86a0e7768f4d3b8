// Choosing a tile for a product, and launching it. No choice here changes a bit of the result.
#pragma once

#include <span>

#include "cuda/stream.h"
#include "cuda/weights.h"

namespace warploom::cuda {

struct GemmTile {
  int warpgroups;
  int cols;
  int chunks;
};

std::span<const GemmTile> gemm_tiles();

// The fields are those of GemmParams.
struct GemmPlan {
  GemmTile tile;
  int x_rows;
  int x_sharers;
  int weight_sharers;
  int stages;
};

struct GemmShape {
  int max_rows;
  int weight_rows;
  int inputs;
};

// The plan for a given tile and cluster, and the one that we expect to be fastest.
GemmPlan plan_gemm(const GemmShape& shape, GemmTile tile, int x_sharers, int weight_sharers);
GemmPlan plan_gemm(const GemmShape& shape, int multiprocessors);

// `rows` is in device memory, and at most `max_rows`.
void launch_gemm(Stream& stream, const GemmPlan& plan, const int32_t* rows, int max_rows,
                 const PackedLinear& weight, const Matrix& in, const Matrix& out);

}  // namespace warploom::cuda
