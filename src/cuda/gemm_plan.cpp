#include "cuda/gemm_plan.h"

#include <algorithm>
#include <array>

namespace warploom::cuda {
namespace {

#define WARPLOOM_PLAIN(...) GemmTile{Scaling::kNone, __VA_ARGS__},
#define WARPLOOM_BY_ROWS(...) GemmTile{Scaling::kRows, __VA_ARGS__},
#define WARPLOOM_BY_BLOCKS(...) GemmTile{Scaling::kBlocks, __VA_ARGS__},
#define WARPLOOM_EXPERTS(...) WARPLOOM_PLAIN(__VA_ARGS__, Stack::kExperts)
#define WARPLOOM_EXPERTS_MX(...) WARPLOOM_PLAIN(__VA_ARGS__, Stack::kMxExperts)
#define WARPLOOM_EXPERTS_BY_ROWS(...) WARPLOOM_BY_ROWS(__VA_ARGS__, Stack::kExperts)
#define WARPLOOM_EXPERTS_BY_BLOCKS(...) WARPLOOM_BY_BLOCKS(__VA_ARGS__, Stack::kExperts)
#define WARPLOOM_LINKED(stack, ...)        \
  WARPLOOM_PLAIN(__VA_ARGS__, stack, true) \
  WARPLOOM_BY_ROWS(__VA_ARGS__, stack, true) WARPLOOM_BY_BLOCKS(__VA_ARGS__, stack, true)
#define WARPLOOM_LINKED_ONE(...) WARPLOOM_LINKED(Stack::kOne, __VA_ARGS__)
#define WARPLOOM_LINKED_EXPERTS(...) WARPLOOM_LINKED(Stack::kExperts, __VA_ARGS__)
#define WARPLOOM_LINKED_MX(...) WARPLOOM_PLAIN(__VA_ARGS__, Stack::kMxExperts, true)
// clang-format off
constexpr std::array kTiles{
    WARPLOOM_GEMM_TILES(WARPLOOM_PLAIN)
    WARPLOOM_GEMM_TILES_BY_ROWS(WARPLOOM_BY_ROWS)
    WARPLOOM_GEMM_TILES_BY_BLOCKS(WARPLOOM_BY_BLOCKS)
    WARPLOOM_EXPERT_TILES(WARPLOOM_EXPERTS)
    WARPLOOM_EXPERT_TILES_MX(WARPLOOM_EXPERTS_MX)
    WARPLOOM_EXPERT_TILES_BY_ROWS(WARPLOOM_EXPERTS_BY_ROWS)
    WARPLOOM_EXPERT_TILES_BY_BLOCKS(WARPLOOM_EXPERTS_BY_BLOCKS)
    WARPLOOM_LINKED_TILES(WARPLOOM_LINKED_ONE)
    WARPLOOM_LINKED_EXPERT_TILES(WARPLOOM_LINKED_EXPERTS)
    WARPLOOM_LINKED_EXPERT_TILES_MX(WARPLOOM_LINKED_MX)};
// clang-format on

// A narrowing product directly follows the widening one. With few rows, it has no pause to fill
// with loads, and fewer of them in flight end sooner.
constexpr int kShallowBytes = 136 * 1024;
constexpr int kFewestStages = 3;

// With so few rows, so many blocks stream weights as fast as all would. The next product's blocks
// then find free multiprocessors, where they load their first weights meanwhile.
constexpr int kStreamingRows = 8;
constexpr int kStreamingBlocks = 64;

bool has_few_rows(const GemmShape& shape) {
  return shape.stack == Stack::kOne && !shape.linked && shape.max_rows <= kStreamingRows;
}

bool can_run(const GemmPlan& plan, const GemmShape& shape) {
  const GemmTile& tile = plan.tile;
  if (tile.scaling != shape.scaling || tile.stack != shape.stack) return false;
  if (tile.linked != shape.linked) return false;
  if (shape.has_run_scales && !tile.fits_runs()) return false;
  if (shape.writes_codes && tile.cols != kCodesTileCols) return false;
  if (tile.stack != Stack::kOne && plan.clusters_down(shape) > 1) return false;
  if (tile.unfolds() && plan.cluster() > 1) return false;
  // A stage that went past a head's inputs would read the next head's.
  const bool fits_heads = shape.head_rows % (tile.cols * plan.x_sharers) == 0 &&
                          2 * shape.inputs % (tile.chunks * kGemmChunkBytes) == 0;
  return (shape.head_rows == 0 || fits_heads) && plan.stages >= kFewestStages;
}

GemmPlan plan_with(const GemmShape& shape, GemmTile tile, int x_sharers, int weight_sharers) {
  const int x_rows =
      tile.warpgroups == 1 ? std::min(64, round_up(shape.max_rows, 8 * x_sharers)) : 128;
  GemmPlan plan{tile, x_rows, x_sharers, weight_sharers, 0};
  const bool shallow = has_few_rows(shape) && shape.inputs > shape.weight_rows;
  plan.stages = std::min(((shallow ? kShallowBytes : kGemmSharedBytes - shape.spare_shared_bytes) -
                          plan.shared_bytes()) /
                             tile.stage_bytes(x_rows),
                         kGemmMaxStages);
  return plan;
}

// A multiprocessor's clock cycles for each chunk of inputs, over all its tiles.
double cost_of(const GemmPlan& plan, const GemmShape& shape, int multiprocessors) {
  const GemmTile& tile = plan.tile;
  const int waves = ceil_div(plan.clusters_for(shape), multiprocessors / plan.cluster());
  const double cols = tile.cols;
  double multiply = tile.warpgroups * std::max(2 * cols, 64 + cols);
  if (tile.scaling == Scaling::kBlocks) {
    multiply = std::max(1.05 * multiply, multiply / tile.warpgroups + cols + 150.0 / tile.chunks);
  }
  if (tile.unfolds()) multiply = std::max(multiply, cols + tile.warpgroups * (64 + cols));
  const double loaded = 1.0 * tile.weight_bytes() / (tile.chunks * kGemmChunkBytes);
  const double from_l2 = 4.0 * plan.x_rows / plan.x_sharers + 4 * loaded / plan.weight_sharers;
  // A ring of few stages keeps less of memory's latency covered.
  const double shallowness =
      tile.stack != Stack::kOne && tile.warpgroups == 2 ? 1 + 1.0 / plan.stages : 1;
  const double from_memory = 6 * shallowness * loaded /
                             (shape.expert_spans * ceil_div(shape.max_rows, 64 * tile.warpgroups));
  return waves * (std::max({multiply, from_l2, from_memory}) + 0.1 * from_l2 + 4 * plan.cluster());
}

}  // namespace

std::vector<GemmPlan> gemm_plans(const GemmShape& shape) {
  std::vector<GemmPlan> plans;
  for (const GemmTile& tile : kTiles) {
    for (const auto& [x_sharers, weight_sharers] : {std::pair{1, 1}, {2, 1}, {1, 2}}) {
      if (weight_sharers > 1 && shape.max_rows <= 64 * tile.warpgroups) continue;
      const GemmPlan plan = plan_with(shape, tile, x_sharers, weight_sharers);
      if (can_run(plan, shape)) plans.push_back(plan);
    }
  }
  return plans;
}

GemmPlan plan_gemm(const GemmShape& shape, int multiprocessors) {
  return std::ranges::min(gemm_plans(shape), {}, [&](const GemmPlan& plan) {
    const int tiles = plan.tiles_for(shape);
    const bool streams = has_few_rows(shape) && plan.tile.warpgroups == 1 && plan.cluster() == 1 &&
                         tiles >= kStreamingBlocks && tiles <= multiprocessors;
    return std::pair{streams ? tiles : multiprocessors + 1, cost_of(plan, shape, multiprocessors)};
  });
}

}  // namespace warploom::cuda
