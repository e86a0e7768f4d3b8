#include "cuda/integer_gemm.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <bit>
#include <span>
#include <vector>

#include "base/error.h"
#include "cuda/gpu.h"
#include "cuda/integer_image.h"
#include "cuda/matrices.h"
#include "cuda/tensor_map.h"

namespace warploom::cuda {
namespace {

#define WARPLOOM_TILE(...) IntegerTile{__VA_ARGS__},
constexpr std::array kInt4Tiles{WARPLOOM_INT4_TILES(WARPLOOM_TILE)};
constexpr std::array kInt8Tiles{WARPLOOM_INT8_TILES(WARPLOOM_TILE)};

constexpr int kFewestStages = 3;           // A warpgroup may hold two while it waits for the next.
constexpr int kPrepareBlocks = 4;          // For each multiprocessor.
constexpr int kLookaheadBytes = 24 << 20;  // Half of L2.
constexpr double kLookaheadShare = 0.8;    // Of memory's bandwidth.

// No choice here changes a bit of the result.
struct Plan {
  IntegerTile tile;
  int runs;
  int slot_bytes;
  int tiles;
  int stages = 0;

  int stage_bytes() const { return tile.x_bytes() + runs * slot_bytes; }
};

// A multiprocessor's clock cycles for each chunk, over all its tiles. A scheduler has one warp of
// each warpgroup, which unfolds while the others multiply, or hands its sums on.
double cost_of(const Plan& plan, bool is_int8, int multiprocessors) {
  const double unfold = is_int8 ? 70 : 85;
  const double multiply = 2.0 * plan.tile.tokens;
  const double alone = plan.tile.turns > 1 ? multiply + 90 : multiply + 2 * unfold;
  const double busy = std::max(plan.runs * std::max(unfold, multiply), alone);
  const double from_l2 = plan.stage_bytes() / 40.0 / plan.tile.chunks;
  return ceil_div(plan.tiles, multiprocessors) *
         (std::max(busy, from_l2) + 0.1 * from_l2 + 30.0 / plan.tile.chunks + plan.tile.runs);
}

Plan plan_for(const Product& product, const IntegerLayout& layout) {
  const GemmShape shape = product.shape();
  const int runs = ceil_div(shape.weight_rows, kRunRows);
  std::vector<Plan> plans;
  for (const IntegerTile& tile : layout.is_int8() ? std::span<const IntegerTile>(kInt8Tiles)
                                                  : std::span<const IntegerTile>(kInt4Tiles)) {
    const int down = ceil_div(shape.max_rows, tile.tokens);
    if (product.weight.experts > 0 && down > 1) continue;
    for (int own = tile.trades_registers() ? tile.runs : 1; own <= tile.runs; ++own) {
      Plan plan{tile, own, layout.bytes_of(tile.chunks), shape.spans * down * ceil_div(runs, own)};
      const int bytes = kGemmSharedBytes - shape.spare_shared_bytes - tile.relay_bytes();
      plan.stages = std::min(bytes / plan.stage_bytes(), kGemmMaxStages);
      if (plan.stages >= kFewestStages) plans.push_back(plan);
    }
  }
  if (plans.empty()) throw Error("no tile takes spans of {} rows", shape.max_rows);
  return std::ranges::min(plans, {}, [&](const Plan& plan) {
    return cost_of(plan, layout.is_int8(), Gpu::use().multiprocessors());
  });
}

// For blocks that have one tile each, whenever there are rows.
Lookahead lookahead_of(const PackedLinear& next, int blocks) {
  const int run_bytes = integer_layout(next).run_bytes();
  const int runs = ceil_div(next.weight_rows, kRunRows);
  const int pieces = std::min(run_bytes, kLookaheadBytes / runs) / Lookahead::kPieceBytes;
  const double seconds =
      blocks * Lookahead::kPieceBytes / (kLookaheadShare * Gpu::use().memory_bytes_s());
  // The ends of the runs, as the next product's own ring takes their beginnings.
  return {next.weight + run_bytes - pieces * Lookahead::kPieceBytes, run_bytes, runs, pieces * runs,
          static_cast<int>(seconds * 1e9)};
}

bool prepares(const Linear& weight) {
  return weight.quantization == Quantization::kInt8 || weight.int4.reorders;
}

// They come first, and a thread reads them in pairs.
size_t row_scales_bytes(int rows) { return round_up<size_t>(sizeof(float) * (rows + 2), 256); }

}  // namespace

size_t prepared_bytes(const Linear& weight, int rows) {
  if (!prepares(weight)) return 0;
  return row_scales_bytes(rows) + size_t{kGemmChunkBytes} * integer_layout(weight).chunks() * rows;
}

IntegerGemmParams integer_params(const Product& product) {
  const IntegerLayout layout = integer_layout(product.weight);
  IntegerGemmParams params{common_params(product),
                           product.weight.weight,
                           layout,
                           layout.scale_bytes(),
                           std::countr_zero(unsigned(layout.scale_places / kInt4Unit)),
                           layout.run_bytes()};
  params.chunks = layout.chunks();
  return params;
}

ProductInput launch_input(Stream& stream, const Product& product, GemmParams& params) {
  const auto& [weight, in, out, rows, max_rows, spans, transfer, changes] = product;
  const auto value_bytes = static_cast<int>(size_of(in.dtype));
  if (const DeviceCodes codes = codes_of(in); codes.data != nullptr) {
    return {reinterpret_cast<std::byte*>(codes.data), in.rows, codes.stride,
            codes.stride / kGemmChunkBytes};
  }
  if (!prepares(weight)) {
    return {static_cast<std::byte*>(in.data), in.rows, in.stride * value_bytes,
            ceil_div(weight.inputs * value_bytes, kGemmChunkBytes)};
  }
  const IntegerLayout layout = integer_layout(weight);
  auto* scales = reinterpret_cast<float*>(weight.prepared);
  std::byte* x = weight.prepared + row_scales_bytes(max_rows);
  const int blocks = std::min(max_rows, kPrepareBlocks * Gpu::use().multiprocessors());
  stream.launch(
      fmt::format("prepare_inputs_{}", name_of(in.dtype)),
      {blocks, kInputsThreads, value_bytes * weight.inputs},
      PrepareInputsParams{params.rows, spans.list, std::max(spans.rows, 1), in.data, in.stride,
                          weight.inputs, weight.order, x, scales, layout.places});
  params.row_scales = scales;
  return {x, max_rows, kGemmChunkBytes * layout.chunks(), layout.chunks()};
}

void launch_integer_gemm(Stream& stream, const Product& product) {
  const auto& [weight, in, out, rows, max_rows, spans, transfer, changes] = product;
  IntegerGemmParams params = integer_params(product);
  const Plan plan = plan_for(product, params.layout);
  const GemmShape shape = product.shape();
  params.slot_bytes = plan.slot_bytes;
  params.tile_runs = plan.runs;
  params.x_is_ready = changes.values != nullptr && !prepares(weight);
  params.stages = plan.stages;
  params.handover = handover_of(shape, plan.tiles, plan.runs * plan.slot_bytes);
  if (params.handover.pace_ns > 0 && weight.next != nullptr && shape.max_rows <= plan.tile.tokens) {
    params.ahead = lookahead_of(*weight.next, plan.tiles);
  }
  params.stream_weights = shape.expert_spans * ceil_div(shape.max_rows, plan.tile.tokens) == 1;
  params.x_rows = plan.tile.tokens == 8 && max_rows == 1 ? 1 : plan.tile.tokens;
  const ProductInput x = launch_input(stream, product, params);
  params.x =
      map_of_operand(x.data, x.stride_bytes, {x.rows, x.chunks}, {params.x_rows, plan.tile.chunks});
  stream.launch(fmt::format("gemm_{}_{}_{}_{}", name_of(weight.quantization), plan.tile.runs,
                            plan.tile.tokens, name_of(weight.dtype)),
                {std::min(plan.tiles, Gpu::use().multiprocessors()), plan.tile.threads(plan.runs),
                 plan.stages * plan.stage_bytes() + plan.tile.relay_bytes()},
                params);
  if (out.codes.data != nullptr) launch_quantize(stream, rows, max_rows, out);
}

}  // namespace warploom::cuda
