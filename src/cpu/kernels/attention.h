// Causal attention over the paged cache. Prefill and decode are the same code. Softmax and sums are
// FP32; queries and weights are rounded only where the multiplier takes BF16.
//
// Work:   a block of queries that share a kv head visits each page once: a product for the scores,
//         a step of each query's running softmax, and a product with the values.
//         An FP8 page is first widened to T. Its keys' scales multiply the scores, and its values'
//         the weights.
// Order:  pages go left to right from fixed positions. A key that a query may not see has weight
//         exactly 0 and leaves its sums as they were, so its neighbours in the block do not matter.
// Hazard: where no token was stored, a page holds any bytes, and 0 * NaN is NaN. So scores of such
//         keys are replaced, and their values are left out of the product, or cleared if they share
//         a group with a stored one. A panel of values may reach past head_dim, and so a little
//         past the page; those sums are dropped.
#pragma once

#include <type_traits>

#include "cpu/kernels/multiply.h"
#include "cpu/kernels/pages.h"
#include "cpu/kernels/quantize.h"
#include "cpu/kernels/rows.h"

namespace warploom::cpu::WARPLOOM_ISA {

template <typename Cached>
inline constexpr bool kHasScales = std::is_same_v<Cached, Float8>;

template <typename Cached>
struct CacheBlock {
  Cached* keys;
  Cached* values;
  PageScales scales;

  CacheBlock(const AttentionCall& call, const StepSequence& sequence, int page, int kv_head) {
    const ptrdiff_t elements = ptrdiff_t{kPageTokens} * call.head_dim;
    const ptrdiff_t scale_bytes = kHasScales<Cached> ? sizeof(Float16) * kPageTokens : 0;
    keys = page_of<Cached>(call.pages, sequence, page) + 2 * (elements + scale_bytes) * kv_head;
    values = keys + elements;
    if constexpr (kHasScales<Cached>) {
      scales.keys = reinterpret_cast<Float16*>(values + elements);
      scales.values = scales.keys + kPageTokens;
    }
  }
};

inline float* head_of(const AttentionCall& call, int row, int head) {
  return row_of<float>(call.qkv, row) + static_cast<ptrdiff_t>(head) * call.head_dim;
}

inline float* query_of(const AttentionCall& call, int row, int head) {
  return head_of(call, row, call.layer.gated ? 2 * head : head);
}

// In place.
inline void normalize_and_rotate(const AttentionCall& call, const Norm& norm, int row,
                                 float* head) {
  if (norm.weight != nullptr) normalize(norm, head, call.head_dim, head);
  if (call.angles == nullptr) return;
  const int half = call.angles->cols / 2;
  const float* angles = row_of<float>(*call.angles, row);
  for (int i = 0; i < half; i += kLanes) {
    const int left = half - i;
    const Vec cos = load(angles + i, left);
    const Vec sin = load(angles + half + i, left);
    const Vec x = load(head + i, left);
    const Vec y = load(head + half + i, left);
    store(head + i, x * cos - y * sin, left);
    store(head + half + i, y * cos + x * sin, left);
  }
}

// The cache holds `Cached`, laid out for the multiplier of T.
template <typename T, typename Cached>
void store_token(const AttentionCall& call, const StepSequence& sequence, int row, int kv_head) {
  const int dim = call.head_dim;
  const int position = sequence.first_position + row - sequence.first_row;
  const ptrdiff_t token = position % kPageTokens;
  const CacheBlock<Cached> block(call, sequence, position / kPageTokens, kv_head);

  float* key = query_of(call, row, call.query_heads) + kv_head * dim;
  normalize_and_rotate(call, call.layer.key_norm, row, key);
  float* value = key + call.kv_heads * dim;
  if (const Norm& norm = call.layer.value_norm; norm.weight != nullptr) {
    normalize(norm, value, dim, value);
  }
  if constexpr (kHasScales<Cached>) {
    block.scales.keys[token] = divide_by_cache_scale(key, dim);
    block.scales.values[token] = divide_by_cache_scale(value, dim);
  }

  // Keys are the columns of a right operand, and values are its depth.
  Cached* panel = block.keys + token / kPanelWidth * kPanelWidth * dim;
  scatter<kGroup<T>>(key, dim, panel + right_offset<T>(0, token % kPanelWidth, kPanelWidth),
                     kPanelWidth * kGroup<T>);

  Cached* to = block.values + right_offset<T>(token, 0, dim);
  if constexpr (kGroup<T> == 1) {
    copy_scaled(value, 1, dim, to);
  } else {
    if (token % kGroup<T> == 0 && row == sequence.first_row + sequence.rows - 1) {
      std::memset(to, 0, sizeof(Cached) * kGroup<T> * dim);
    }
    scatter<1>(value, dim, to, kGroup<T>);
  }
}

// The positions that query `i` of the block sees.
inline Range visible_to(const AttentionCall& call, const QueryBlock& block, int i) {
  const int group = call.query_heads / call.kv_heads;
  const int end = block.sequence->first_position + (block.queries.begin + i) / group + 1;
  return {call.layer.window > 0 ? max(0, end - call.layer.window) : 0, end};
}

template <typename T, typename Cached>
void attend(const AttentionCall& call, const QueryBlock& own, const QueryBlock& following,
            float* scratch) {
  const StepSequence& sequence = *own.sequence;
  const int kv_head = own.kv_head;
  const Range queries = own.queries;
  const Attention& layer = call.layer;
  const int dim = call.head_dim;
  const int width = divide_up(dim, kPanelWidth) * kPanelWidth;
  const int group = call.query_heads / call.kv_heads;
  const int count = queries.end - queries.begin;
  const auto row_of_query = [&](int i) { return sequence.first_row + (queries.begin + i) / group; };
  const auto head_of_query = [&](int i) { return kv_head * group + (queries.begin + i) % group; };
  const auto scaled = [&](ptrdiff_t i) { return reinterpret_cast<Left<T>*>(scratch) + i * width; };
  const auto sums = [&](ptrdiff_t i) { return scratch + (count + i) * width; };
  // `size` values of the cache, as the multiplier takes them. Valid until the next call.
  const auto operand = [&](const Cached* from, [[maybe_unused]] int size) -> const T* {
    if constexpr (kHasScales<Cached>) {
      T* wide = reinterpret_cast<T*>(sums(count));
      widen_codes(from, size, wide, from);
      return wide;
    } else {
      return from;
    }
  };

  Range visible[kMaxQueries] = {};
  RunningSoftmax softmax[kMaxQueries];
  alignas(Vec) float scores[kMaxQueries][kPageTokens];
  alignas(Vec) Left<T> weights[kMaxQueries][kPageTokens];
  for (int i = 0; i < count; ++i) {
    const int row = row_of_query(i);
    float* query = query_of(call, row, head_of_query(i));
    normalize_and_rotate(call, layer.query_norm, row, query);
    copy_scaled(query, layer.scale, dim, scaled(i));
    visible[i] = visible_to(call, own, i);
    softmax[i] = layer.sinks != nullptr ? RunningSoftmax::with_sink(layer.sinks[head_of_query(i)])
                                        : RunningSoftmax::empty();
  }
  std::memset(sums(0), 0, sizeof(float) * count * width);

  const CacheBlock<Cached> after(call, *following.sequence,
                                 visible_to(call, following, 0).begin / kPageTokens,
                                 following.kv_head);
  const int last_page = (visible[count - 1].end - 1) / kPageTokens;
  for (int page = visible[0].begin / kPageTokens; page <= last_page; ++page) {
    const CacheBlock<Cached> block(call, sequence, page, kv_head);
    const CacheBlock<Cached> next =
        page < last_page ? CacheBlock<Cached>(call, sequence, page + 1, kv_head) : after;
    const int first = page * kPageTokens;
    // The keys of this page that any of the queries sees, in whole groups.
    const int begin = max(visible[0].begin - first, 0) / kGroup<T> * kGroup<T>;
    const int end =
        divide_up(min(visible[count - 1].end - first, kPageTokens), kGroup<T>) * kGroup<T>;

    for (ptrdiff_t key = begin - begin % kPanelWidth; key < end; key += kPanelWidth) {
      multiply<Product<T>>(count, {.left = scaled(0),
                                   .left_stride = width,
                                   .right = operand(block.keys + key * dim, kPanelWidth * dim),
                                   .right_columns = kPanelWidth,
                                   .depth = dim,
                                   .sums = &scores[0][key],
                                   .sums_stride = kPageTokens,
                                   .accumulate = false,
                                   .upcoming = block.values + key * dim});
    }
    for (int i = 0; i < count; ++i) {
      if constexpr (kHasScales<Cached>) scale_scores(block.scales.keys, scores[i]);
      if (layer.score_cap != 0) cap_values(layer.score_cap, scores[i], kPageTokens);
      softmax[i].add_page<kHasScales<Cached>>(block.scales, scores[i],
                                              {visible[i].begin - first, visible[i].end - first},
                                              weights[i], sums(i), width);
    }
    const T* values = operand(block.values + begin * dim, (end - begin) * dim);
    for (ptrdiff_t column = 0; column < dim; column += kPanelWidth) {
      multiply<Product<T>>(count, {.left = &weights[0][begin],
                                   .left_stride = kPageTokens,
                                   .right = values + right_offset<T>(0, column, dim),
                                   .right_columns = dim,
                                   .depth = end - begin,
                                   .sums = sums(0) + column,
                                   .sums_stride = width,
                                   .accumulate = true,
                                   .upcoming = next.keys + column * kPageTokens});
    }
  }

  for (int i = 0; i < count; ++i) {
    const float* gates = query_of(call, row_of_query(i), head_of_query(i)) + dim;
    for (int col = 0; layer.gated && col < dim; col += kLanes) {
      store(sums(i) + col, load(sums(i) + col) * sigmoid(load(gates + col, dim - col)));
    }
    write_row(call.out, row_of_query(i), [&](auto* to) {
      copy_scaled(sums(i), 1 / sum_lanes(softmax[i].total), dim, to + head_of_query(i) * dim);
    });
  }
}

}  // namespace warploom::cpu::WARPLOOM_ISA
