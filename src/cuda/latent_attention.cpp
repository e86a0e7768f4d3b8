#include "cuda/latent_attention.h"

#include <algorithm>
#include <numbers>

#include "base/error.h"
#include "cuda/attention.h"
#include "cuda/gemm.h"
#include "cuda/gpu.h"
#include "cuda/matrices.h"
#include "cuda/tensor_map.h"

namespace warploom::cuda {
namespace {

// The expanded form takes so many heads at a time, which bounds the memory for keys and values.
constexpr int kPassHeads = 16;
constexpr size_t kValueBytes = 2;
constexpr size_t kCounterBytes = 256;  // It keeps what follows aligned.
constexpr int kChunkValues = kGemmChunkBytes / kValueBytes;

size_t running_floats(int multiprocessors) {
  return size_t{kLatentQueryTile} * kLatentRank * multiprocessors;
}

size_t decode_bytes(int heads, int parts, int multiprocessors) {
  return kCounterBytes + sizeof(float) * (running_floats(multiprocessors) +
                                          size_t{1} * parts * heads * part_floats(kLatentRank));
}

// In bytes, in the order in which they lie.
struct Scratch {
  size_t absorbed;
  size_t context;
  size_t expanded;  // Twice.
  size_t decode;

  Scratch(const BackendOptions& options, int multiprocessors) {
    const size_t heads = options.query_heads;
    const size_t tokens = context_tokens(options.limits);
    absorbed = kValueBytes * options.limits.rows * heads * kLatentRank;
    context = kValueBytes * tokens * kLatentWidth;
    expanded = kValueBytes * tokens * std::min<size_t>(heads, kPassHeads) * kPlainDim;
    decode = decode_bytes(options.query_heads, kMaxParts, multiprocessors);
  }

  size_t total() const { return absorbed + context + 2 * expanded + decode; }
};

// Each head's key rows, or its value rows, one head after another.
MatrixSource half_of(const MatrixSource& weight, int half) {
  const auto read = [&weight, half](int first, int rows, DType dtype, void* out) {
    for (int row = first, count = 0; row < first + rows; row += count) {
      count = std::min(first + rows - row, kPlainDim - row % kPlainDim);
      weight.read((row / kPlainDim * 2 + half) * kPlainDim + row % kPlainDim, count, dtype,
                  static_cast<std::byte*>(out) + size_of(dtype) * kLatentRank * (row - first));
    }
  };
  return {weight.rows / 2, kLatentRank, read};
}

// Only in 16 bits.
MatrixSource heads_transposed(const MatrixSource& keys) {
  const auto read = [&keys](int first, int rows, DType dtype, void* out) {
    std::vector<uint16_t> head(size_t{kPlainDim} * kLatentRank);
    auto* next = static_cast<uint16_t*>(out);
    for (int row = first; row < first + rows; ++row) {
      if (row == first || row % kLatentRank == 0) {
        keys.read(row / kLatentRank * kPlainDim, kPlainDim, dtype, head.data());
      }
      for (int col = 0; col < kPlainDim; ++col)
        *next++ = head[col * kLatentRank + row % kLatentRank];
    }
  };
  return {keys.rows / kPlainDim * kLatentRank, kPlainDim, read};
}

// The same weight, of which each head reads only its own columns of the input.
PackedLinear by_heads(PackedLinear weight, int head_rows, int head_stride) {
  weight.head_rows = head_rows;
  weight.head_stride = head_stride;
  return weight;
}

PackedLinear some_heads(PackedLinear weight, int first, int heads) {
  weight.weight += kValueBytes * weight.stride * first * kPlainDim;
  weight.outputs = weight.weight_rows = heads * kPlainDim;
  return weight;
}

HeadRows head_rows(const Matrix& matrix, int first_col, int head_stride) {
  return {matrix.columns(first_col, 0).data, matrix.stride, head_stride};
}

CUtensorMap map_of(const Matrix& matrix, int rows, Extent box) {
  return map_of_operand(matrix.data, kValueBytes * matrix.stride,
                        {rows, matrix.cols / kChunkValues}, box);
}

float log2_scale(float scale) { return scale * std::numbers::log2e_v<float>; }

const PackedExpansion& expansion_of(const LatentAttention& layer) {
  return static_cast<const PackedExpansion&>(*layer.expansion);
}

}  // namespace

PackedExpansion load_expansion(const std::function<PackedLinear(const LinearSource&)>& load,
                               const MatrixSource& weight) {
  const MatrixSource keys = half_of(weight, 0);
  return {{}, load({keys}), load({half_of(weight, 1)}), load({heads_transposed(keys)})};
}

PackedExpansion load_expansion(WeightLoader& loader, const MatrixSource& weight) {
  return load_expansion(std::bind_front(&WeightLoader::load, &loader), weight);
}

void reload_expansion(WeightLoader& loader, const MatrixSource& weight,
                      const PackedExpansion& packed) {
  const auto reload = [&](const LinearSource& source, const PackedLinear& place) {
    loader.reload({&source, 1}, place);
  };
  const MatrixSource keys = half_of(weight, 0);
  reload({keys}, packed.keys);
  reload({half_of(weight, 1)}, packed.values);
  reload({heads_transposed(keys)}, packed.transposed_keys);
}

size_t LatentDecode::scratch_bytes(int heads, int parts) {
  return decode_bytes(heads, parts, Gpu::use().multiprocessors());
}

void LatentDecode::launch(Stream& stream, const DeviceStep* step) const {
  const int blocks = Gpu::use().multiprocessors();
  const int ways = latent_ways(heads);
  auto* floats = reinterpret_cast<float*>(scratch + kCounterBytes);
  LatentDecodeParams params{.cache = head_rows(cache, 0, 0),
                            .step = step,
                            .latent_queries = latent_queries,
                            .rotary_queries = rotary_queries,
                            .out = out,
                            .parts = floats + running_floats(blocks),
                            .running = floats,
                            .taken = reinterpret_cast<int32_t*>(scratch),
                            .heads = heads,
                            .sharers = 2 - ways % 2,
                            .per_head = ceil_div(kPerHeadUnit, static_cast<unsigned>(heads)),
                            .scale_log2 = log2_scale(scale),
                            .slack = kSlackLog2 / log2_scale(scale)};
  if (!Gpu::use().kernels().are_portable) {
    params.latents = map_of(cache, cache.rows, {kPageTokens, kLatentRank / 2 / kChunkValues});
    params.rotary_keys =
        map_of(cache.columns(kLatentRank, kLatentRotary), cache.rows, {kPageTokens, 1});
  }
  stream.launch(fmt::format("latent_decode_{}", name_of(cache.dtype)),
                attention_launch(kLatentWidth, kLatentRank,
                                 {blocks / ways * ways, kLatentDecodeThreads,
                                  kLatentDecodeSharedBytes, params.sharers}),
                params);
  stream.launch(fmt::format("merge_latent_parts_{}", name_of(cache.dtype)),
                {6 * blocks, kMergeLatentThreads}, params);
}

void PagedLatents::check(const LatentShape& shape) {
  const auto& [rank, rotary, plain, value] = shape;
  if (rank != kLatentRank || rotary != kLatentRotary || plain != kPlainDim || value != kPlainDim) {
    throw InputError(
        "the GPU takes a kv_lora_rank, qk_rope_head_dim, qk_nope_head_dim and v_head_dim of {}, "
        "{}, {} and {}, not {}, {}, {} and {}; pass --device cpu",
        kLatentRank, kLatentRotary, kPlainDim, kPlainDim, rank, rotary, plain, value);
  }
}

size_t PagedLatents::scratch_bytes(const BackendOptions& options, int multiprocessors) {
  return Scratch(options, multiprocessors).total();
}

int PagedLatents::layer_launches(const BackendOptions& options) {
  return 7 + 3 * ceil_div(options.query_heads, kPassHeads);
}

PagedLatents::PagedLatents(Stream& stream, const BackendOptions& options, int pages, Region& region)
    : options_(options),
      pages_(pages),
      cache_(region.allocate(size_t{kLatentPageBytes} * pages * options.cache.layer_count())),
      scratch_(allocate_device(scratch_bytes(options, Gpu::use().multiprocessors()))) {
  const Scratch scratch(options, Gpu::use().multiprocessors());
  stream.clear(scratch_.get(), scratch.total());
  std::byte* next = scratch_.get();
  const auto take = [&](size_t bytes) { return std::exchange(next, next + bytes); };
  const auto matrix = [&](size_t bytes, int rows) {
    const auto cols = static_cast<int>(bytes / kValueBytes / rows);
    return Matrix{take(bytes), options.dtype, rows, cols, cols};
  };
  const int tokens = context_tokens(options.limits);
  absorbed_ = matrix(scratch.absorbed, options.limits.rows);
  context_ = matrix(scratch.context, tokens);
  keys_ = matrix(scratch.expanded, tokens);
  values_ = matrix(scratch.expanded, tokens);
  decode_scratch_ = take(scratch.decode);
}

AttentionShape PagedLatents::shape(int heads, const StepLimits& limits) {
  return {heads, 1, Gpu::use().multiprocessors(), kLatentPageBytes, context_tokens(limits)};
}

// The absorbed form's last product also writes the prompts' rows that lie among its own.
void PagedLatents::launch(Stream& stream, const DeviceStep* step, GraphShape graph,
                          const LatentCall& call) const {
  const auto& [layer, queries, latents, angles, out] = call;
  stream.launch(typed("store_latents"), {graph.rows, kStoreLatentsThreads},
                StoreLatentsParams{step,
                                   latents.data,
                                   latents.stride,
                                   options_.query_heads,
                                   head_rows(queries, kPlainDim, kExpandedDim),
                                   {layer.latent_norm.weight, layer.latent_norm.epsilon,
                                    static_cast<const float*>(angles.data), angles.stride},
                                   cache_of(layer)});
  absorb(stream, step, graph.rows, call);
  if (!graph.decodes_alone) expand(stream, step, graph.rows, call);
  if (out.codes.data != nullptr) launch_quantize(stream, &step->row_count, graph.rows, out);
}

CacheMemory PagedLatents::memory() const {
  CacheMemory layers;
  for (size_t i = 0; i < options_.cache.layers.size(); ++i) {
    layers.push_back({cache_ + i * pages_ * kLatentPageBytes,
                      kLatentPageBytes,
                      {"GPU", 1, 1, kLatentPageBytes}});
  }
  return layers;
}

std::byte* PagedLatents::cache_of(const LatentAttention& layer) const {
  return cache_ + size_t{kLatentPageBytes} * pages_ * layer.layer;
}

std::string PagedLatents::typed(std::string_view kernel) const {
  return fmt::format("{}_{}", kernel, name_of(options_.dtype));
}

void PagedLatents::absorb(Stream& stream, const DeviceStep* step, int rows,
                          const LatentCall& call) const {
  const PackedExpansion& weights = expansion_of(call.layer);
  launch_gemm(stream, {by_heads(weights.transposed_keys, kLatentRank, kExpandedDim), call.queries,
                       absorbed_, &step->generated_end, rows});
  const HeadRows absorbed = head_rows(absorbed_, 0, kLatentRank);
  const Matrix cache{cache_of(call.layer), options_.dtype, pages_ * kPageTokens, kLatentWidth,
                     kLatentWidth};
  LatentDecode{cache,
               absorbed,
               head_rows(call.queries, kPlainDim, kExpandedDim),
               absorbed,
               options_.query_heads,
               call.layer.scale,
               decode_scratch_}
      .launch(stream, step);
  launch_gemm(stream, {by_heads(weights.values, kPlainDim, kLatentRank), absorbed_,
                       call.out.columns(0, call.out.cols), &step->generated_end, rows});
}

void PagedLatents::expand(Stream& stream, const DeviceStep* step, int rows,
                          const LatentCall& call) const {
  const PackedExpansion& weights = expansion_of(call.layer);
  const int blocks = Gpu::use().multiprocessors();
  const int tokens = context_.rows;
  stream.launch("gather_context", {2 * blocks, kGatherContextThreads},
                GatherContextParams{step, cache_of(call.layer), context_.data});

  for (int first = 0; first < options_.query_heads; first += kPassHeads) {
    const int heads = std::min(kPassHeads, options_.query_heads - first);
    const auto project = [&](const PackedLinear& weight, const Matrix& out) {
      launch_gemm(stream,
                  {some_heads(weight, first, heads), context_, out, &step->context_rows, tokens});
    };
    project(weights.keys, keys_);
    project(weights.values, values_);

    const Matrix queries = call.queries.columns(first * kExpandedDim, heads * kExpandedDim);
    const Matrix rotary = context_.columns(kLatentRank, kLatentRotary);
    const auto attend = [&]<typename Operand>(const Operand& of_queries, const Operand& of_keys,
                                              const Operand& of_rotary, const Operand& of_values) {
      stream.launch(typed("latent_prefill"),
                    attention_launch(kExpandedDim, kPlainDim,
                                     {blocks, kLatentPrefillThreads, kLatentPrefillSharedBytes}),
                    ExpandedParams<Operand>{of_queries, of_keys, of_rotary, of_values, step,
                                            head_rows(call.out, first * kPlainDim, kPlainDim),
                                            heads, log2_scale(call.layer.scale),
                                            kSlackLog2 / log2_scale(call.layer.scale)});
    };
    if (Gpu::use().kernels().are_portable) {
      attend(head_rows(queries, 0, kExpandedDim), head_rows(keys_, 0, kPlainDim),
             head_rows(rotary, 0, 0), head_rows(values_, 0, kPlainDim));
    } else {
      constexpr Extent kPage{kPageTokens, 1};
      attend(map_of(queries, rows, {kQueryTile, kExpandedDim / kChunkValues}),
             map_of(keys_, tokens, kPage), map_of(rotary, tokens, kPage),
             map_of(values_, tokens, kPage));
    }
  }
}

}  // namespace warploom::cuda
