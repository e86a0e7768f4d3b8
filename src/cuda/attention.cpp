#include "cuda/attention.h"

#include <algorithm>
#include <limits>
#include <numbers>

#include "base/error.h"
#include "cuda/gpu.h"
#include "cuda/kernels/attention.h"
#include "cuda/matrices.h"

namespace warploom::cuda {

void PagedAttention::check(const BackendOptions& options) {
  const KvShape cache = options.cache.layers.front();
  if (std::ranges::count(options.cache.layers, cache) != options.cache.layer_count()) {
    throw InputError("the GPU takes heads of one shape; pass --device cpu");
  }
  if (cache.head_dim != 64 && cache.head_dim != 128) {
    throw InputError("the GPU takes a head_dim of 64 or 128, not {}; pass --device cpu",
                     cache.head_dim);
  }
  if (options.query_heads > kMaxGroup * cache.kv_heads) {
    throw InputError(
        "the GPU takes up to {} query heads for each KV head, not {}; pass --device cpu", kMaxGroup,
        options.query_heads / cache.kv_heads);
  }
}

size_t PagedAttention::scratch_bytes(const BackendOptions& options) {
  return PagedLayer::parts_bytes(kMaxParts, options.query_heads,
                                 options.cache.layers.front().head_dim) +
         PagedLayer::arrivals_bytes(kMaxParts, options.query_heads);
}

PagedAttention::PagedAttention(Stream& stream, const BackendOptions& options, int pages,
                               Region& region)
    : options_(options),
      shape_(PagedLayer::shape_of(options.query_heads, options.cache, options.cache_dtype())),
      layer_bytes_(pages * shape_.page_bytes),
      cache_(region.allocate(options.cache.layer_count() * layer_bytes_)) {
  const int heads = options.query_heads;
  parts_ = allocate_device(
      PagedLayer::parts_bytes(kMaxParts, heads, options.cache.layers.front().head_dim));
  arrivals_ = allocate_device(PagedLayer::arrivals_bytes(kMaxParts, heads));
  stream.clear(arrivals_.get(), PagedLayer::arrivals_bytes(kMaxParts, heads));
}

CacheMemory PagedAttention::memory() const {
  const int heads = shape_.kv_heads;
  CacheMemory layers;
  for (int i = 0; i < options_.cache.layer_count(); ++i) {
    layers.push_back({cache_ + i * layer_bytes_,
                      shape_.page_bytes,
                      {"Hopper", 2, heads, shape_.page_bytes / 2 / heads}});
  }
  return layers;
}

void PagedAttention::launch(Stream& stream, const DeviceStep* step, GraphShape graph,
                            const AttentionCall& call) const {
  const PagedLayer layer{shape_,
                         options_.cache.layers.front().head_dim,
                         options_.cache_dtype(),
                         cache_ + layer_bytes_ * call.layer.layer,
                         parts_.get(),
                         arrivals_.get()};
  layer.launch(stream, step, graph, call);
}

AttentionShape PagedLayer::shape_of(int query_heads, const CacheSpec& cache, DType cache_dtype) {
  const KvShape layer = cache.layers.front();
  return {query_heads / layer.kv_heads, layer.kv_heads,
          kDecodeBlocks * Gpu::use().multiprocessors(), cache.layer_bytes(layer, cache_dtype)};
}

size_t PagedLayer::parts_bytes(int parts, int query_heads, int head_dim) {
  return sizeof(float) * parts * query_heads * part_floats(head_dim);
}

size_t PagedLayer::arrivals_bytes(int parts, int query_heads) {
  return sizeof(int32_t) * parts * query_heads;
}

void PagedLayer::launch(Stream& stream, const DeviceStep* step, GraphShape graph,
                        const AttentionCall& call) const {
  const auto& [layer, qkv, angles, out] = call;
  if (layer.gated || layer.score_cap != 0 || !layer.stores || layer.value_norm.weight != nullptr ||
      (angles != nullptr && angles->cols != head_dim)) {
    throw InputError("the GPU does not run this model's attention; pass --device cpu");
  }
  const auto transform = [&](const Norm& norm) {
    return HeadTransform{
        norm.weight, norm.epsilon,
        call.angles != nullptr ? static_cast<const float*>(call.angles->data) : nullptr,
        call.angles != nullptr ? call.angles->stride : 0};
  };
  const float scale_log2 = layer.scale * std::numbers::log2e_v<float>;
  const AttentionParams params{
      .step = step,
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
  const std::string form = fmt::format(
      "{}{}_{}", head_dim, cache_dtype == DType::kFloat8 ? "_fp8" : "", name_of(qkv.dtype));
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
  // A narrower head is only part of a block.
  if (out.codes.data != nullptr && head_dim != kFloat8Block) {
    launch_quantize(stream, &step->row_count, graph.rows, out);
  }
}

}  // namespace warploom::cuda
