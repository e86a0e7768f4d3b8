#include "cuda/gemm.h"

#include <fmt/format.h>

#include <algorithm>

#include "cuda/gpu.h"
#include "cuda/integer_gemm.h"
#include "cuda/matrices.h"
#include "cuda/portable_gemm.h"
#include "cuda/tensor_map.h"

namespace warploom::cuda {
namespace {

// The part of a stage that one of the blocks that share an operand loads.
Extent slice_of(const GemmTile& tile, int rows, int sharers) {
  return tile.chunks > 1 ? Extent{rows, tile.chunks / sharers} : Extent{rows / sharers, 1};
}

// The tensors that the copy engine reads.
void describe_tensors(const Product& product, const GemmPlan& plan, GemmParams& params) {
  const auto& [weight, in, out, rows, max_rows, spans, transfer, changes] = product;
  const GemmTile& tile = plan.tile;
  const int chunks = params.chunks;
  const int heads = weight.head_rows > 0 ? weight.weight_rows / weight.head_rows : 1;
  const DeviceCodes x = codes_of(in);
  // Experts with many rows keep L2 so busy that fetching ahead costs more than it saves.
  const Fetch fetch =
      tile.stages_results() && plan.weight_sharers > 1 ? Fetch::kExact : Fetch::kAhead;
  params.x =
      map_of_operand(content_of(in), x.data != nullptr ? x.stride : in.stride * size_of(in.dtype),
                     {max_rows, (heads - 1) * params.head_chunks + chunks},
                     slice_of(tile, plan.x_rows, plan.x_sharers), fetch);
  if (!tile.unfolds()) {
    params.weight = map_of_operand(weight.weight, weight.stride * size_of(weight.dtype),
                                   {weight.stacked_rows(), chunks},
                                   slice_of(tile, tile.cols, plan.weight_sharers), fetch);
  }
  if (tile.scaling == Scaling::kBlocks) {
    params.x_scales =
        map_of_scales(x.scales, x.scale_stride, {max_rows, chunks}, {plan.x_rows, tile.chunks});
  }
  constexpr int kChunkCols = kGemmChunkBytes / 2;
  params.stages_results = tile.stages_results() && !weight.adds && weight.outputs >= kStagedCols;
  if (params.stages_results) {
    params.staged_out =
        map_of_operand(out.data, out.stride * size_of(out.dtype),
                       {max_rows, weight.outputs / kChunkCols}, {16, kStagedCols / kChunkCols});
  }
  if (params.has_run_scales) {
    const int floats = kRunScalesFloats * ceil_div(weight.stacked_rows(), kScaleRunRows);
    params.run_scales = map_of_scales(weight.scales, floats, {floats, chunks},
                                      {kRunScalesFloats * tile.runs(), tile.chunks});
  }
}

GemmParams params_of(const Product& product, const GemmPlan& plan) {
  const auto& [weight, in, out, rows, max_rows, spans, transfer, changes] = product;
  const GemmShape shape = product.shape();
  const auto chunks_of = [&](int values) {
    return static_cast<int>(values * size_of(product.weight.dtype) / kGemmChunkBytes);
  };
  GemmParams params = common_params(product);
  params.column_scales = weight.scaling == Scaling::kRows ? weight.scales : nullptr;
  params.row_scales = in.codes.scales;
  params.chunks = chunks_of(weight.stride);
  params.x_rows = plan.x_rows;
  params.stages = plan.stages;
  params.x_sharers = plan.x_sharers;
  params.weight_sharers = plan.weight_sharers;
  params.handover = handover_of(shape, plan.tiles_for(shape), plan.tile.weight_bytes());
  params.has_run_scales = weight.scaling == Scaling::kBlocks;
  params.stream_weights = shape.expert_spans * plan.clusters_down(shape) == 1;
  params.head_rows = weight.head_rows;
  params.head_chunks = chunks_of(weight.head_stride);
  describe_tensors(product, plan, params);
  if (transfer != nullptr) {
    params.transfer = *transfer;
    if (weight.experts == 0) params.transfer.cluster_rows = plan.x_rows * plan.weight_sharers;
    if (transfer->direction == Direction::kScatter)
      params.transfer.panel_bytes = 2 * plan.tile.cols;
  }
  return params;
}

std::string kernel_of(const GemmTile& tile, DType dtype) {
  const std::string_view scaled = tile.scaling == Scaling::kRows ? "rows" : "blocks";
  const std::string_view stacked = tile.unfolds() ? "mx_" : "experts_";
  return fmt::format("gemm_{}_{}_{}_{}{}{}", tile.warpgroups, tile.cols, tile.chunks,
                     tile.linked ? "linked_" : "", tile.stack == Stack::kOne ? "" : stacked,
                     tile.scaling == Scaling::kNone ? name_of(dtype) : scaled);
}

}  // namespace

void launch_gemm(Stream& stream, const Product& product) {
  if (Gpu::use().kernels().are_portable) return portable::launch_gemm(stream, product);
  if (product.weight.has_integers()) return launch_integer_gemm(stream, product);
  launch_gemm(stream, product, plan_gemm(product.shape(), Gpu::use().multiprocessors()));
}

void launch_gemm(Stream& stream, const Product& product, const GemmPlan& plan) {
  const GemmShape shape = product.shape();
  const int clusters =
      std::min(plan.clusters_for(shape), Gpu::use().multiprocessors() / plan.cluster());
  stream.launch(
      kernel_of(plan.tile, product.weight.dtype),
      {clusters * plan.cluster(), plan.tile.threads(), plan.shared_bytes(), plan.cluster()},
      params_of(product, plan));
  if (product.out.codes.data != nullptr && !shape.writes_codes) {
    launch_quantize(stream, product.rows, product.max_rows, product.out);
  }
}

}  // namespace warploom::cuda
