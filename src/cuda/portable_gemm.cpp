#include "cuda/portable_gemm.h"

#include <fmt/format.h>

#include <algorithm>
#include <limits>

#include "cuda/gpu.h"
#include "cuda/integer_gemm.h"
#include "cuda/matrices.h"
#include "cuda/transfers.h"
#include "cuda/weight_layout.h"

namespace warploom::cuda::portable {
namespace {

int tiles_in(const GemmShape& shape, const Tile& tile) {
  return shape.spans * ceil_div(shape.max_rows, tile.tokens) *
         ceil_div(shape.weight_rows, tile.rows);
}

int resident_blocks(const Tile& tile, const GpuKernels& kernels) {
  return std::min(tile.resident_blocks(kernels.level),
                  kernels.blocks_with(tile.shared_bytes(kernels.level)));
}

// The busiest multiprocessor's clock cycles for each step. It waits for its tensor cores, for
// shared memory, for L2, or for the one chain of a block that has it alone.
double cycles_of(const GemmShape& shape, const Tile& tile, const GpuShape& gpu) {
  const auto& [multiprocessors, kernels] = gpu;
  const int tiles = ceil_div(tiles_in(shape, tile), multiprocessors);
  const double multiply = tile.rows * tile.tokens / 64.0;
  const double copied = 1.0 * tile.stage_bytes() / tile.steps;
  const double fetched =
      tile.multiplying_warps() * (tile.warp_rows + tile.warp_tokens) * kStepBytes;
  const double chain = 30 + 200.0 / tile.steps / (tile.stages_at(kernels.level) - 1);
  const double busy = std::max({multiply, (copied + fetched) / 110, copied / 32});
  return tiles * busy + chain * tiles / std::min(tiles, resident_blocks(tile, kernels));
}

Params params_of(Stream& stream, const Product& product, const Tile& tile) {
  const auto& [weight, in, out, rows, max_rows, spans, transfer, changes] = product;
  Params params{weight.has_integers() ? integer_params(product)
                                      : IntegerGemmParams{common_params(product), weight.weight}};
  const ProductInput x = launch_input(stream, product, params);
  const auto value_bytes = static_cast<int>(size_of(in.dtype));
  params.x_data = x.data;
  params.x_stride = x.stride_bytes;
  params.x_bytes = x.chunks * kGemmChunkBytes;
  params.weight_stride = weight.stride * static_cast<int>(size_of(weight.dtype));
  if (!weight.has_integers()) {
    params.chunks =
        (tile.format == Format::kWidened ? 2 : 1) * params.weight_stride / kGemmChunkBytes;
  }
  if (tile.format == Format::kMxFloat4) params.run_bytes = static_cast<int>(bytes_of_run(weight));
  params.head_rows = weight.head_rows;
  params.head_stride = weight.head_stride * value_bytes;
  params.span_tiles = ceil_div(spans.rows, tile.tokens);

  if (weight.scaling == Scaling::kRows) params.column_scales = weight.scales;
  if (weight.scaling == Scaling::kBlocks) {
    params.weight_blocks = reinterpret_cast<const RunScales*>(weight.scales);
    params.weight_runs = ceil_div(weight.stacked_rows(), kScaleRunRows);
  }
  if (in.codes.scaling == Scaling::kRows) params.row_scales = in.codes.scales;
  if (in.codes.scaling == Scaling::kBlocks) {
    params.x_blocks = in.codes.scales;
    params.x_blocks_stride = codes_of(in).scale_stride;
  }
  return params;
}

}  // namespace

Format format_of(const Linear& weight, const GpuKernels& kernels) {
  switch (weight.quantization) {
    case Quantization::kFloat8:
      return kernels.has_float8() ? Format::kFloat8 : Format::kWidened;
    case Quantization::kMxFloat4:
      return Format::kMxFloat4;
    case Quantization::kInt4:
      return Format::kInt4;
    case Quantization::kInt8:
      return Format::kInt8;
    default:
      return Format::kPlain;
  }
}

std::vector<Tile> tiles_for(const GemmShape& shape, Format format, const GpuKernels& kernels) {
#define WARPLOOM_TILE_OF(...) Tile{__VA_ARGS__},
  std::vector<Tile> tiles{WARPLOOM_PORTABLE_TILES(WARPLOOM_TILE_OF, format)};
  if (format == Format::kPlain) {
    tiles.insert(tiles.end(), {WARPLOOM_PORTABLE_PLAIN_TILES(WARPLOOM_TILE_OF, format)});
  } else if (format == Format::kInt4) {
    tiles.insert(tiles.end(), {WARPLOOM_PORTABLE_INT4_TILES(WARPLOOM_TILE_OF, format)});
  }
  std::erase_if(tiles, [&](const Tile& tile) {
    return !tile.exists_at(kernels.level) || resident_blocks(tile, kernels) == 0 ||
           shape.head_rows % tile.rows != 0;
  });
  return tiles;
}

Tile plan_tile(const GemmShape& shape, Format format, const GpuShape& gpu) {
  const std::vector<Tile> tiles = tiles_for(shape, format, gpu.kernels);
  // A block of Turing's has one stage in flight, so for few tokens the most blocks are the best.
  const Tile least = std::ranges::min(tiles, {}, &Tile::rows);
  if (gpu.kernels.level < 80 && shape.max_rows <= least.tokens) return least;
  // Most cards have far slower tensor cores than the model's, so none multiplies padding by choice.
  int enough = std::numeric_limits<int>::max();
  for (const Tile& tile : tiles) {
    if (tile.tokens >= shape.max_rows) enough = std::min(enough, tile.tokens);
  }
  return std::ranges::min(tiles, {}, [&](const Tile& tile) {
    return std::pair{tile.tokens > enough, cycles_of(shape, tile, gpu)};
  });
}

void launch_gemm(Stream& stream, const Product& product) {
  const Gpu& gpu = Gpu::use();
  launch_gemm(stream, product,
              plan_tile(product.shape(), format_of(product.weight, gpu.kernels()), gpu.shape()));
}

void launch_gemm(Stream& stream, const Product& product, const Tile& tile) {
  const auto& [weight, in, out, rows, max_rows, spans, transfer, changes] = product;
  const Gpu& gpu = Gpu::use();
  const auto carry = [&](Direction direction) {
    if (product.transfer == nullptr || product.transfer->direction != direction) return;
    launch_carry(stream, *product.transfer);
  };
  const int blocks = std::min(tiles_in(product.shape(), tile),
                              gpu.multiprocessors() * resident_blocks(tile, gpu.kernels()));
  // From FP8 to FP32, neither operand has a dtype to go by.
  const DType dtype = out.dtype != DType::kFloat32 ? out.dtype
                      : in.dtype != DType::kFloat8 ? in.dtype
                                                   : DType::kFloat16;
  carry(Direction::kGather);
  const Params params = params_of(stream, product, tile);
  stream.launch(fmt::format("gemm_{}_{}_{}_{}_{}_{}", name_of(weight.quantization), tile.rows,
                            tile.tokens, tile.steps, tile.stages, name_of(dtype)),
                {blocks, tile.threads(), tile.shared_bytes(gpu.kernels().level)}, params);
  if (out.codes.data != nullptr) launch_quantize(stream, rows, max_rows, out);
  carry(Direction::kScatter);
}

}  // namespace warploom::cuda::portable
