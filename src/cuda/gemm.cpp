#include "cuda/gemm.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <limits>
#include <numbers>

#include "cuda/gpu.h"
#include "cuda/kernels/gemm.h"

namespace warploom::cuda {
namespace {

#define WARPLOOM_LIST(...) GemmTile{__VA_ARGS__},
constexpr std::array kTiles{WARPLOOM_GEMM_TILES(WARPLOOM_LIST)};

constexpr int kAlignmentBytes = 1024;
// For the ring: a whole multiprocessor, or half of one, which leaves the next product room to load
// its weights.
constexpr int kWholeRingBytes = 225 * 1024;
constexpr int kHalfRingBytes = 108 * 1024;

int stage_bytes(const GemmTile& tile, int x_rows) {
  return tile.chunks * (x_rows + tile.cols) * kGemmChunkBytes;
}

int clusters_of(const GemmPlan& plan, const GemmShape& shape) {
  return ceil_div(shape.max_rows, 64 * plan.tile.warpgroups * plan.weight_sharers) *
         ceil_div(shape.weight_rows, plan.tile.cols * plan.x_sharers);
}

// A multiprocessor's clock cycles for each chunk of inputs, over all its tiles.
double cost_of(const GemmPlan& plan, const GemmShape& shape, int multiprocessors) {
  const int cluster = plan.x_sharers * plan.weight_sharers;
  const int waves = ceil_div(clusters_of(plan, shape), multiprocessors / cluster);
  const double cols = plan.tile.cols;
  const double multiply = plan.tile.warpgroups * std::max(2 * cols, 64 + cols);
  const double from_l2 = 4.0 * plan.x_rows / plan.x_sharers + 4 * cols / plan.weight_sharers;
  const double from_memory = 6 * cols / ceil_div(shape.max_rows, 64 * plan.tile.warpgroups);
  return waves * (std::max({multiply, from_l2, from_memory}) + 0.1 * from_l2 + 4 * cluster);
}

CUtensorMap map_of(const void* data, DType dtype, int rows, int cols, int stride, int box_rows) {
  const std::array<cuuint64_t, 2> sizes{static_cast<cuuint64_t>(cols),
                                        static_cast<cuuint64_t>(rows)};
  const cuuint64_t stride_bytes = stride * size_of(dtype);
  const std::array<cuuint32_t, 2> box{kGemmChunk, static_cast<cuuint32_t>(box_rows)};
  const std::array<cuuint32_t, 2> steps{1, 1};
  CUtensorMap map{};
  check(driver().cuTensorMapEncodeTiled(
      &map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 2, const_cast<void*>(data), sizes.data(), &stride_bytes,
      box.data(), steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
      CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE));
  return map;
}

}  // namespace

std::span<const GemmTile> gemm_tiles() { return kTiles; }

GemmPlan plan_gemm(const GemmShape& shape, GemmTile tile, int x_sharers, int weight_sharers) {
  const int x_rows =
      tile.warpgroups == 1 ? std::min(64, round_up(shape.max_rows, 8 * x_sharers)) : 128;
  const bool half = shape.max_rows <= 32 && tile.warpgroups == 1;
  const int stages = (half ? kHalfRingBytes : kWholeRingBytes) / stage_bytes(tile, x_rows);
  return {tile, x_rows, x_sharers, weight_sharers, std::min(stages, kGemmMaxStages)};
}

GemmPlan plan_gemm(const GemmShape& shape, int multiprocessors) {
  GemmPlan best{};
  double least = std::numeric_limits<double>::infinity();
  for (const GemmTile& tile : kTiles) {
    for (const auto& [x_sharers, weight_sharers] : {std::pair{1, 1}, {2, 1}, {1, 2}}) {
      const GemmPlan plan = plan_gemm(shape, tile, x_sharers, weight_sharers);
      const double cost = cost_of(plan, shape, multiprocessors);
      if (plan.stages >= 3 && cost < least) {
        best = plan;
        least = cost;
      }
    }
  }
  return best;
}

void launch_gemm(Stream& stream, const GemmPlan& plan, const int32_t* rows, int max_rows,
                 const PackedLinear& weight, const Matrix& in, const Matrix& out) {
  const GemmTile& tile = plan.tile;
  GemmParams params{.x = map_of(in.data, in.dtype, in.rows, weight.inputs, in.stride,
                                plan.x_rows / plan.x_sharers),
                    .weight = map_of(weight.weight.get(), weight.dtype, weight.weight_rows,
                                     weight.inputs, weight.inputs, tile.cols / plan.weight_sharers),
                    .rows = rows,
                    .bias = reinterpret_cast<const float*>(weight.bias.get()),
                    .out = out.data,
                    .out_stride = out.stride,
                    .inputs = weight.inputs,
                    .weight_rows = weight.weight_rows,
                    .outputs = weight.outputs,
                    .x_rows = plan.x_rows,
                    .stages = plan.stages,
                    .x_sharers = plan.x_sharers,
                    .weight_sharers = plan.weight_sharers,
                    .gated = weight.gated,
                    .float_out = out.dtype == DType::kFloat32,
                    .stream_weights = max_rows <= 64 * tile.warpgroups * plan.weight_sharers};
  if (weight.activation == Activation::kSilu) params.linear = 1;
  if (weight.activation == Activation::kGeluTanh) {
    params.linear = 2 * std::numbers::sqrt2_v<float> * std::numbers::inv_sqrtpi_v<float>;
    params.cubic = 0.044715F * params.linear;
  }

  const int cluster = plan.x_sharers * plan.weight_sharers;
  const int clusters = std::min(clusters_of(plan, {max_rows, weight.weight_rows, weight.inputs}),
                                Gpu::use().multiprocessors() / cluster);
  stream.launch(fmt::format("gemm_{}_{}_{}_{}", tile.warpgroups, tile.cols, tile.chunks,
                            name_of(weight.dtype)),
                {clusters * cluster, gemm_threads(tile.warpgroups),
                 plan.stages * stage_bytes(tile, plan.x_rows) + kAlignmentBytes, cluster},
                params);
}

}  // namespace warploom::cuda
