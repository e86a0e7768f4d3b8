#include "cuda/attention.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <numbers>

#include "base/error.h"
#include "cuda/gpu.h"
#include "cuda/kernels/general.h"
#include "cuda/kernels/portable/attention.h"
#include "cuda/matrices.h"

namespace warploom::cuda {
namespace {

int width_of(KvShape layer) { return round_up(layer.head_dim, kGpuHeadMultiple); }

// In the order of their first layers.
std::vector<KvShape> distinct_shapes(const CacheSpec& cache) {
  std::vector<KvShape> shapes;
  for (const KvShape layer : cache.layers) {
    if (std::ranges::count(shapes, layer) == 0) shapes.push_back(layer);
  }
  return shapes;
}

// All layers share it.
struct ScratchBytes {
  ScratchBytes(const BackendOptions& options, const GpuShape& gpu) {
    const GeneralTiling widest{width_of(std::ranges::max(options.cache.layers, {}, width_of))};
    parts = PagedLayer::parts_bytes(kMaxParts, options.query_heads, widest.width);
    arrivals = PagedLayer::arrivals_bytes(kMaxParts, options.query_heads);
    merged = PagedLayer::merged_bytes(widest.width, gpu);
  }

  size_t parts;
  size_t arrivals;
  size_t merged;
};

bool is_plain(int head_dim, const AttentionCall& call) {
  const Attention& layer = call.layer;
  return (head_dim == 64 || head_dim == 128) && !layer.gated && layer.score_cap == 0 &&
         layer.stores && layer.value_norm.weight == nullptr &&
         (call.angles == nullptr || call.angles->cols == head_dim);
}

}  // namespace

LaunchShape attention_launch(int key_cols, int value_cols, const LaunchShape& on_hopper) {
  const Gpu& gpu = Gpu::use();
  if (!gpu.kernels().are_portable) return on_hopper;
  const portable::AttentionTiling tiling{key_cols, value_cols, gpu.kernels().level};
  const int resident =
      std::min(tiling.resident_blocks(), gpu.kernels().blocks_with(tiling.shared_bytes()));
  return {resident * on_hopper.blocks, tiling.threads(), tiling.shared_bytes()};
}

void PagedAttention::check(const BackendOptions& options) {
  const std::vector<KvShape> shapes = distinct_shapes(options.cache);
  if (shapes.size() > kMaxKvShapes) {
    throw InputError("the GPU takes heads of up to {} shapes, not {}; pass --device cpu",
                     kMaxKvShapes, shapes.size());
  }
  for (const KvShape shape : shapes) {
    constexpr std::array kHeadDims{64, 96, 128, 256, 512};
    if (std::ranges::count(kHeadDims, shape.head_dim) == 0) {
      throw InputError(
          "the GPU takes a head_dim of 64, 96, 128, 256 or 512, not {}; pass --device cpu",
          shape.head_dim);
    }
    if (options.query_heads > kMaxGroup * shape.kv_heads) {
      throw InputError(
          "the GPU takes up to {} query heads for each KV head, not {}; pass --device cpu",
          kMaxGroup, options.query_heads / shape.kv_heads);
    }
  }
}

size_t PagedAttention::scratch_bytes(const BackendOptions& options, const GpuShape& gpu) {
  const ScratchBytes bytes(options, gpu);
  return bytes.parts + bytes.arrivals + bytes.merged;
}

PagedAttention::PagedAttention(Stream& stream, const BackendOptions& options, int pages,
                               Region& region) {
  const DType dtype = options.cache_dtype();
  CacheSpec padded = options.cache;
  padded.head_multiple = kGpuHeadMultiple;
  std::byte* cache = region.allocate(pages * padded.page_bytes(dtype));

  const ScratchBytes bytes(options, Gpu::use().shape());
  parts_ = allocate_device(bytes.parts);
  arrivals_ = allocate_device(bytes.arrivals);
  stream.clear(arrivals_.get(), bytes.arrivals);
  if (bytes.merged > 0) merged_ = allocate_device(bytes.merged);

  const std::vector<KvShape> distinct = distinct_shapes(options.cache);
  for (const KvShape shape : distinct) {
    shapes_.push_back(PagedLayer::shape_of(options.query_heads, shape, dtype));
  }
  for (const KvShape layer : options.cache.layers) {
    const ptrdiff_t index = std::ranges::find(distinct, layer) - distinct.begin();
    layers_.push_back({{shapes_[index], layer.head_dim, dtype, cache, parts_.get(), arrivals_.get(),
                        merged_.get()},
                       index});
    cache += pages * shapes_[index].page_bytes;
  }
}

CacheMemory PagedAttention::memory() const {
  CacheMemory memory;
  for (const Layer& layer : layers_) {
    const AttentionShape& shape = layer.paged.shape;
    memory.push_back({layer.paged.cache,
                      shape.page_bytes,
                      {"GPU", 2, shape.kv_heads, shape.page_bytes / 2 / shape.kv_heads}});
  }
  return memory;
}

void PagedAttention::launch(Stream& stream, const DeviceStep* steps, GraphShape graph,
                            const AttentionCall& call) const {
  const Layer& layer = layers_.at(call.layer.layer);
  layer.paged.launch(stream, steps + layer.shape, graph, call);
}

AttentionShape PagedLayer::shape_of(int query_heads, KvShape layer, DType cache_dtype) {
  return {
      .group = query_heads / layer.kv_heads,
      .kv_heads = layer.kv_heads,
      .decode_blocks = kDecodeBlocks * Gpu::use().multiprocessors(),
      .page_bytes = size_t{2} * layer.kv_heads * cached_head_bytes(width_of(layer), cache_dtype),
      .width = width_of(layer)};
}

size_t PagedLayer::parts_bytes(int parts, int query_heads, int head_dim) {
  return sizeof(float) * parts * query_heads * part_floats(head_dim);
}

size_t PagedLayer::merged_bytes(int head_dim, const GpuShape& gpu) {
  const GeneralTiling tiling{head_dim};
  const size_t each = gpu.kernels.are_portable ? portable::kMergedBytes
                      : tiling.shares_merged() ? 0
                                               : tiling.merged_bytes();
  return each * gpu.multiprocessors;
}

size_t PagedLayer::arrivals_bytes(int parts, int query_heads) {
  return sizeof(int32_t) * parts * query_heads;
}

void PagedLayer::check(int head_dim, const AttentionCall& call) {
  if (is_plain(head_dim, call)) return;
  const int rotated = call.angles != nullptr ? call.angles->cols : 0;
  if (head_dim == 64) {
    throw InputError(
        "the GPU takes gates, capped scores, normalized values, shared keys and partial RoPE only "
        "with a head_dim above 64; pass --device cpu");
  }
  if (rotated % 4 != 0) {
    throw InputError(
        "the GPU rotates a multiple of 4 of a head's values, not {}; pass --device cpu", rotated);
  }
}

void PagedLayer::launch(Stream& stream, const DeviceStep* step, GraphShape graph,
                        const AttentionCall& call) const {
  check(head_dim, call);
  const Matrix& out = call.out;
  const bool plain = is_plain(head_dim, call) && !Gpu::use().kernels().are_portable;
  if (plain) {
    launch_plain(stream, step, graph, call);
  } else {
    launch_general(stream, step, graph, call);
  }
  // Only the plain kernels write codes, and only where a head is a whole block.
  if (out.codes.data != nullptr && !(plain && head_dim == kFloat8Block)) {
    launch_quantize(stream, &step->row_count, graph.rows, out);
  }
}

AttentionParams PagedLayer::params_of(const DeviceStep* step, const AttentionCall& call) const {
  const auto& [layer, qkv, angles, out] = call;
  const auto transform = [&](const Norm& norm) {
    return HeadTransform{
        norm.weight, norm.epsilon,
        call.angles != nullptr ? static_cast<const float*>(call.angles->data) : nullptr,
        call.angles != nullptr ? call.angles->stride : 0};
  };
  const float scale_log2 = (layer.score_cap != 0 ? std::abs(layer.score_cap) : layer.scale) *
                           std::numbers::log2e_v<float>;
  return {.step = step,
          .qkv = qkv.data,
          .out = out.data,
          .codes = codes_of(out),
          .qkv_stride = qkv.stride,
          .out_stride = out.stride,
          .group = shape.group,
          .window = layer.window > 0 ? layer.window : std::numeric_limits<int32_t>::max(),
          .scale_log2 = scale_log2,
          .slack = kSlackLog2 / scale_log2,
          .queries = transform(layer.query_norm),
          .keys = transform(layer.key_norm),
          .cache = {reinterpret_cast<char*>(cache), shape.kv_heads},
          .sinks = layer.sinks};
}

std::string PagedLayer::form_of(const AttentionCall& call) const {
  return fmt::format("{}{}_{}", shape.width, cache_dtype == DType::kFloat8 ? "_fp8" : "",
                     name_of(call.qkv.dtype));
}

void PagedLayer::launch_plain(Stream& stream, const DeviceStep* step, GraphShape graph,
                              const AttentionCall& call) const {
  const AttentionParams params = params_of(step, call);
  const std::string form = form_of(call);
  const int head_bytes = cached_head_bytes(head_dim, cache_dtype);
  const int ring_bytes = decode_stages(head_bytes) * 2 * head_bytes;

  if (!graph.decodes_alone)
    stream.launch("store_kv_" + form, {graph.rows, kStoreKvThreads}, params);
  stream.launch("decode_" + form, {shape.decode_blocks, kDecodeThreads, ring_bytes},
                DecodeParams{params, reinterpret_cast<float*>(parts),
                             reinterpret_cast<int32_t*>(arrivals), !graph.decodes_alone});
  if (!graph.decodes_alone) {
    stream.launch("prefill_" + form,
                  {Gpu::use().multiprocessors(), kPrefillThreads, prefill_shared_bytes(head_dim)},
                  params);
  }
}

void PagedLayer::launch_general(Stream& stream, const DeviceStep* step, GraphShape graph,
                                const AttentionCall& call) const {
  const Attention& layer = call.layer;
  const int rotated = call.angles != nullptr ? call.angles->cols : 0;
  const float cap_log2 = layer.score_cap != 0 ? 2 * std::numbers::log2e_v<float> * layer.scale /
                                                    std::abs(layer.score_cap)
                                              : 0;
  const GeneralParams params{params_of(step, call),
                             {layer.value_norm.weight, layer.value_norm.epsilon, nullptr, 0},
                             head_dim,
                             rotated,
                             layer.gated ? 2 * head_dim : head_dim,
                             layer.stores ? 2 * shape.kv_heads : 0,
                             cap_log2,
                             graph.decodes_alone,
                             reinterpret_cast<float*>(parts),
                             reinterpret_cast<float*>(merged)};
  const std::string form = form_of(call);
  const int blocks = Gpu::use().multiprocessors();
  stream.launch("prepare_heads_" + form, {graph.rows * params.prepare_blocks(), kPrepareThreads},
                params);
  stream.launch(
      "attend_" + form,
      attention_launch(shape.width, shape.width,
                       {blocks, kAttendThreads, GeneralTiling{shape.width}.shared_bytes()}),
      params);
  stream.launch("merge_heads_" + form, {4 * blocks, kMergeHeadsThreads}, params);
}

}  // namespace warploom::cuda
