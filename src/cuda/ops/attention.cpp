// Attention over a caller's pages. Lengths stay on the device, so its items are listed there.
#include "cuda/attention.h"

#include <algorithm>
#include <cmath>

#include "cuda/gpu.h"
#include "cuda/kernels/ops_plan.h"
#include "cuda/latent_attention.h"
#include "cuda/matrices.h"
#include "cuda/ops/operations.h"
#include "cuda/ops/staging.h"

namespace warploom::cuda::ops {
namespace {

constexpr double kSmallestScale = 1e-6;
constexpr double kLargestScale = 1e6;
constexpr size_t kMostPartsBytes = size_t{128} << 20;
constexpr int kMaxLatentHeads = 1024;  // As in a model.

// In elements of the cache.
int head_elements(int head_dim, Element element) {
  return cached_head_bytes(head_dim, dtype_of(element)) /
         static_cast<int>(size_of(dtype_of(element)));
}

// Each has one row, until the caller says otherwise.
Sequences read_sequences(Call& call, int rows) {
  const Tensor table = call.tensor("block_table", {Element::kInt32}, {"batch", "max_pages"});
  call.require_multiple("max_pages", 1);
  const int64_t stride = call.size("batch") > 1 ? table.strides[0] : 0;
  if ((table.strides[1] != 1 && call.size("max_pages") > 1) || stride < 0 ||
      stride * call.size("batch") > INT32_MAX) {
    throw InputError("block_table has strides {}, {}; its rows must be contiguous",
                     table.strides[0], table.strides[1]);
  }
  return {.count = call.size("batch"),
          .rows = rows,
          .lengths = call.tensor("cache_seqlens", kIntegers, {"batch"}).numbers(),
          .pages = static_cast<const PageId*>(table.data),
          .pages_stride = static_cast<int32_t>(stride),
          .max_tokens = call.size("max_pages") * kPageTokens};
}

float read_scale(const Call& call, int head_dim) {
  if (!call.has("softmax_scale")) return 1 / std::sqrt(static_cast<float>(head_dim));
  return static_cast<float>(call.number("softmax_scale", kSmallestScale, kLargestScale));
}

// Only items of a single row are split. A row that finds no room stays whole, which is only slower.
int most_parts(const Sequences& sequences, const ItemRule& rule, int heads, int value_dim) {
  const int64_t segments = ceil_div(sequences.max_tokens, rule.segment_tiles * kKeyTile);
  if (segments == 1) return 0;
  const int64_t singles = rule.item_rows == 1 ? sequences.rows : sequences.count;
  const auto room =
      static_cast<int>(kMostPartsBytes / PagedLayer::parts_bytes(1, heads, value_dim));
  return static_cast<int>(std::min<int64_t>({singles * segments, kMaxParts, room}));
}

// For the sequences that have from `fewest_rows` to `most_rows`.
ItemList make_list(Call& call, const Sequences& sequences, const ItemRule& rule, int fewest_rows,
                   int most_rows, int parts) {
  const int capacity = sequences.rows + parts;
  auto* items = call.scratch<AttentionItem>(size_t{2} * capacity);
  return {rule, fewest_rows, most_rows, parts, capacity, items, items + capacity};
}

const DeviceStep* plan(Call& call, const Sequences& sequences, const ItemList& decode,
                       const ItemList& prefill) {
  const PlanParams params{sequences, decode, prefill, call.scratch<DeviceRow>(sequences.rows),
                          call.scratch<DeviceStep>(1)};
  call.stream().launch("plan_attention",
                       {kListingBlocks + ceil_div(sequences.rows, kOpsThreads), kOpsThreads},
                       params);
  return params.step;
}

// The portable kernels overwrite the queries.
Matrix expendable(Call& call, const Matrix& qkv) {
  if (!Gpu::use().kernels().are_portable) return qkv;
  const size_t value_bytes = size_of(qkv.dtype);
  const size_t row_bytes = value_bytes * qkv.cols;
  auto* copy = call.scratch<std::byte>(row_bytes * qkv.rows);
  call.stream().copy({copy, row_bytes, qkv.data, value_bytes * qkv.stride, row_bytes,
                      static_cast<size_t>(qkv.rows)});
  return {copy, qkv.dtype, qkv.rows, qkv.cols, qkv.cols};
}

}  // namespace

void kv_cache(Call& call) {
  const Element element = call.tensor("dtype", kHalvesOrCodes, {"any"}).element;
  const int head_dim = call.integer("head_dim", 1, kMaxRows);
  if (head_dim != 64 && head_dim != 128) {
    throw InputError("head_dim must be 64 or 128, not {}", head_dim);
  }
  const int kv_heads = call.integer("kv_heads", 1, kMaxRows);
  const int pages = call.integer("pages", 1, kMaxRows / 2 / kv_heads);
  call.allocate("out", element, {pages, 2, kv_heads, head_elements(head_dim, element)});
}

void paged_attention(Call& call) {
  const bool ragged = call.has("cu_seqlens_q");
  const std::string_view rows = ragged ? "tokens" : "batch";
  const Tensor tensor = call.tensor("qkv", kHalves, {rows, "heads + 2 * kv_heads", "head_dim"});
  const int head_dim = call.size("head_dim");
  call.require("head_dim", head_dim == 64 || head_dim == 128, "64 or 128");
  const Matrix qkv = tensor.matrix(2);

  const Element cached = call.is("cache", Element::kFloat8) ? Element::kFloat8 : tensor.element;
  call.set_size("2", 2);
  call.set_size("page", head_elements(head_dim, cached));
  const Matrix cache =
      call.tensor("cache", {cached}, {"pages", "2", "kv_heads", "page"}).dense_matrix();
  call.require_multiple("pages", 1);
  call.require_multiple("kv_heads", 1);
  const int kv_heads = call.size("kv_heads");
  const int heads = call.size("heads + 2 * kv_heads") - 2 * kv_heads;
  if (heads <= 0 || heads % kv_heads != 0 || heads / kv_heads > kMaxGroup) {
    throw InputError("qkv has {} query heads, which must be 1 to {} times the cache's {} KV heads",
                     heads, kMaxGroup, kv_heads);
  }
  call.set_size("heads", heads);
  call.set_size("head_dim / 2", head_dim / 2);

  Sequences sequences = read_sequences(call, qkv.rows);
  call.set_size("batch + 1", sequences.count + 1);
  if (ragged) sequences.starts = call.tensor("cu_seqlens_q", kIntegers, {"batch + 1"}).numbers();
  Attention layer{.scale = read_scale(call, head_dim),
                  .window = call.integer("window", 0, INT32_MAX)};
  const auto sinks = call.optional("sinks", kFloats, {"heads"});
  const auto frequencies = call.optional("frequencies", {Element::kFloat32}, {"head_dim / 2"});
  const Matrix out = call.result("out", {tensor.element}, {rows, "heads", "head_dim"}, 2);
  if (out.rows == 0 || sequences.count == 0) return;

  Staging staging(call);
  layer.sinks = staging.add(sinks);
  const Rotary rotary{staging.add(frequencies)};
  staging.launch();

  const AttentionShape shape = PagedLayer::shape_of(heads, {kv_heads, head_dim}, cache.dtype);
  const auto rule = ItemRule::for_decode(shape.group, kv_heads, shape.decode_blocks);
  ItemList decode =
      make_list(call, sequences, rule, 1, 1, most_parts(sequences, rule, heads, head_dim));
  decode.lists_whole_rows = true;
  const ItemList prefill =
      ragged ? make_list(call, sequences, ItemRule::for_prefill(shape.group), 2, kMaxRows, 0)
             : ItemList{};
  const DeviceStep* step = plan(call, sequences, decode, prefill);

  Matrix angles{nullptr, DType::kFloat32, qkv.rows, head_dim, head_dim};
  if (frequencies) {
    angles.data = call.scratch<float>(size_t{1} * qkv.rows * head_dim);
    launch_rotary_angles(call.stream(), step, qkv.rows, rotary, angles);
  }
  const size_t arrivals_bytes = PagedLayer::arrivals_bytes(decode.max_parts, heads);
  const PagedLayer paged{
      shape,
      head_dim,
      cache.dtype,
      static_cast<std::byte*>(cache.data),
      call.scratch<std::byte>(PagedLayer::parts_bytes(decode.max_parts, heads, head_dim)),
      call.scratch<std::byte>(arrivals_bytes),
      call.scratch<std::byte>(PagedLayer::merged_bytes(head_dim, Gpu::use().shape()))};
  if (arrivals_bytes > 0) call.stream().clear(paged.arrivals, arrivals_bytes);
  paged.launch(call.stream(), step, {.decodes_alone = !ragged, .rows = qkv.rows},
               {layer, expendable(call, qkv), frequencies ? &angles : nullptr, out});
}

void latent_decode(Call& call) {
  call.set_size("1", 1);
  call.set_size("64", kPageTokens);
  call.set_size("512", kLatentRank);
  call.set_size("576", kLatentWidth);
  const Tensor tensor = call.tensor("q", kHalves, {"batch", "tokens", "heads", "576"});
  call.require_multiple("tokens", 1);
  call.require_multiple("heads", 1);
  const int heads = call.size("heads");
  call.require("heads", heads <= kMaxLatentHeads, fmt::format("at most {}", kMaxLatentHeads));
  const Matrix queries = tensor.matrix(2);
  const Matrix cache =
      call.tensor("k_cache", {tensor.element}, {"pages", "64", "1", "576"}).matrix();
  call.require_multiple("pages", 1);
  Sequences sequences = read_sequences(call, queries.rows);
  sequences.rows_each = call.size("tokens");
  const float scale = read_scale(call, kLatentWidth);
  const Matrix out = call.result("out", {tensor.element}, {"batch", "tokens", "heads", "512"}, 2);
  if (out.rows == 0) return;

  const auto rule = ItemRule::for_latents(heads, Gpu::use().multiprocessors());
  const ItemList items = make_list(call, sequences, rule, 1, kMaxRows,
                                   most_parts(sequences, rule, heads, kLatentRank));
  const LatentDecode decode{
      .cache = cache,
      .latent_queries = {queries.data, queries.stride, kLatentWidth},
      .rotary_queries = {queries.columns(kLatentRank, kLatentRotary).data, queries.stride,
                         kLatentWidth},
      .out = {out.data, out.stride, kLatentRank},
      .heads = heads,
      .scale = scale,
      .scratch = call.scratch<std::byte>(LatentDecode::scratch_bytes(heads, items.max_parts))};
  decode.launch(call.stream(), plan(call, sequences, items, {}));
}

}  // namespace warploom::cuda::ops
