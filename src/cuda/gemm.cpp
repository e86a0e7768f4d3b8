#include "cuda/gemm.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <numbers>

#include "cuda/gpu.h"
#include "cuda/matrices.h"

namespace warploom::cuda {
namespace {

// Of a tensor [chunks, rows, cols].
struct Extent {
  int cols;
  int rows;
  int chunks;
};

CUtensorMap map_of(const void* data, bool floats, Extent size, size_t row_bytes, size_t chunk_bytes,
                   Extent box) {
  const std::array sizes{static_cast<cuuint64_t>(size.cols), static_cast<cuuint64_t>(size.rows),
                         static_cast<cuuint64_t>(size.chunks)};
  const std::array<cuuint64_t, 2> strides{row_bytes, chunk_bytes};
  const std::array box_sizes{static_cast<cuuint32_t>(box.cols), static_cast<cuuint32_t>(box.rows),
                             static_cast<cuuint32_t>(box.chunks)};
  const std::array<cuuint32_t, 3> steps{1, 1, 1};
  CUtensorMap map{};
  check(driver().cuTensorMapEncodeTiled(
      &map, floats ? CU_TENSOR_MAP_DATA_TYPE_FLOAT32 : CU_TENSOR_MAP_DATA_TYPE_UINT8, 3,
      const_cast<void*>(data), sizes.data(), strides.data(), box_sizes.data(), steps.data(),
      CU_TENSOR_MAP_INTERLEAVE_NONE,
      floats ? CU_TENSOR_MAP_SWIZZLE_NONE : CU_TENSOR_MAP_SWIZZLE_128B,
      CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE));
  return map;
}

// The tensors that the copy engine reads, as GemmParams describes them.
class Maps {
 public:
  Maps(const GemmTile& tile, int chunks) : stage_chunks_(tile.chunks), chunks_(chunks) {}

  CUtensorMap operand(const void* data, int rows, size_t row_bytes, int tile_rows,
                      int sharers) const {
    const Extent box = stage_chunks_ > 1
                           ? Extent{kGemmChunkBytes, tile_rows, stage_chunks_ / sharers}
                           : Extent{kGemmChunkBytes, tile_rows / sharers, 1};
    return map_of(data, false, {kGemmChunkBytes, rows, chunks_}, row_bytes, kGemmChunkBytes, box);
  }

  CUtensorMap scales(const void* data, int floats, int stride, int tile_floats) const {
    const size_t bytes = stride * sizeof(float);
    return map_of(data, true, {floats, 1, chunks_}, bytes, bytes, {tile_floats, 1, stage_chunks_});
  }

 private:
  int stage_chunks_;
  int chunks_;
};

GemmOutput output_of(const Product& product) {
  if (product.shape().writes_codes) return GemmOutput::kCodes;
  if (product.out.dtype == DType::kFloat32) return GemmOutput::kFloat32;
  return product.out.dtype == DType::kFloat16 ? GemmOutput::kFloat16 : GemmOutput::kBFloat16;
}

Handover handover_of(const GemmShape& shape, const GemmPlan& plan) {
  constexpr int kMostRows = 32;
  constexpr double kLeadSeconds = 4e-6;
  const Gpu& gpu = Gpu::use();
  const int blocks = plan.tiles_for(shape);
  if (shape.max_rows > kMostRows || blocks > gpu.multiprocessors()) return {};
  const double step_seconds =
      blocks * plan.tile.cols * plan.tile.chunks * kGemmChunkBytes / gpu.memory_bytes_s();
  return {static_cast<int>(std::ceil(kLeadSeconds / step_seconds)),
          static_cast<int>(step_seconds * 1e9), true};
}

GemmParams params_of(const Product& product, const GemmPlan& plan) {
  const auto& [weight, in, out, rows, max_rows] = product;
  const GemmTile& tile = plan.tile;
  const size_t row_bytes = weight.stride * size_of(weight.dtype);
  const int chunks = static_cast<int>(row_bytes / kGemmChunkBytes);
  const Maps maps(tile, chunks);
  const DeviceCodes x = codes_of(in);
  const auto* scales = reinterpret_cast<const float*>(weight.scales.get());

  GemmParams params{.x = maps.operand(x.data != nullptr ? x.data : in.data, max_rows,
                                      x.data != nullptr ? x.stride : in.stride * size_of(in.dtype),
                                      plan.x_rows, plan.x_sharers),
                    .weight = maps.operand(weight.weight.get(), weight.weight_rows, row_bytes,
                                           tile.cols, plan.weight_sharers),
                    .rows = rows,
                    .bias = reinterpret_cast<const float*>(weight.bias.get()),
                    .column_scales = weight.scaling == Scaling::kRows ? scales : nullptr,
                    .row_scales = x.scales,
                    .out = out.data,
                    .codes = codes_of(out),
                    .out_stride = out.stride,
                    .chunks = chunks,
                    .weight_rows = weight.weight_rows,
                    .outputs = weight.outputs,
                    .x_rows = plan.x_rows,
                    .stages = plan.stages,
                    .x_sharers = plan.x_sharers,
                    .weight_sharers = plan.weight_sharers,
                    .handover = handover_of(product.shape(), plan),
                    .output = output_of(product),
                    .gated = weight.gated,
                    .adds = weight.adds,
                    .has_run_scales = weight.scaling == Scaling::kBlocks,
                    .stream_weights = max_rows <= 64 * tile.warpgroups * plan.weight_sharers};
  if (tile.scaling == Scaling::kBlocks) {
    params.x_scales = maps.scales(x.scales, max_rows, x.scale_stride, plan.x_rows);
  }
  if (params.has_run_scales) {
    constexpr int kRunFloats = sizeof(RunScales) / sizeof(float);
    const int floats = kRunFloats * ceil_div(weight.weight_rows, kScaleRunRows);
    params.run_scales = maps.scales(scales, floats, floats, kRunFloats * tile.runs());
  }
  if (weight.activation == Activation::kSilu) params.linear = 1;
  if (weight.activation == Activation::kGeluTanh) {
    params.linear = 2 * std::numbers::sqrt2_v<float> * std::numbers::inv_sqrtpi_v<float>;
    params.cubic = 0.044715F * params.linear;
  }
  return params;
}

std::string kernel_of(const GemmTile& tile, DType dtype) {
  const std::string_view scaled = tile.scaling == Scaling::kRows ? "rows" : "blocks";
  return fmt::format("gemm_{}_{}_{}_{}", tile.warpgroups, tile.cols, tile.chunks,
                     tile.scaling == Scaling::kNone ? name_of(dtype) : scaled);
}

}  // namespace

GemmShape Product::shape() const {
  return {max_rows,
          weight.weight_rows,
          weight.inputs,
          in.codes.scaling,
          weight.scaling == Scaling::kBlocks,
          out.codes.data != nullptr && weight.gated && weight.dtype == DType::kFloat8};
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
