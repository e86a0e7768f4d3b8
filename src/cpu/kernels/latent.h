// Causal attention of absorbed queries over a paged cache of latents, all in FP32. Prefill and
// decode are the same code.
//
// Work:   a block of queries, which may be all heads of a row, visits each page once, as in
//         attention.h. A latent is both key and value. It lies as a key, so each panel of values is
//         transposed from it, once for the whole block.
// Order:  as in attention.h.
// Hazard: where no token was stored, a page holds any bytes. Scores of such keys are replaced, and
//         their values are left out of the product.
#pragma once

#include <type_traits>

#include "cpu/kernels/multiply.h"
#include "cpu/kernels/pages.h"
#include "cpu/kernels/rows.h"

namespace warploom::cpu::WARPLOOM_ISA {

// BF16 that is widened and not multiplied in pairs, since keys and values would pair differently.
struct SingleBFloat16 : BFloat16 {};

template <typename T>
using LatentValue = std::conditional_t<kGroup<T> == 1, T, SingleBFloat16>;

// Where a token's first value lies in its page. Its others follow, kPanelWidth apart.
inline ptrdiff_t latent_offset(ptrdiff_t token, int dim) {
  return token / kPanelWidth * kPanelWidth * dim + token % kPanelWidth;
}

// In place.
inline void rotate_pairs(const LatentCall& call, int row, float* values) {
  const int pairs = call.shape.rotary / 2;
  const float* cos = row_of<float>(call.angles, row);
  const float* sin = cos + pairs;
  for (int i = 0; i < pairs; ++i, values += 2) {
    const float x = values[0];
    const float y = values[1];
    values[0] = x * cos[i] - y * sin[i];
    values[1] = y * cos[i] + x * sin[i];
  }
}

template <typename T>
void store_latent(const LatentCall& call, const StepSequence& sequence, int row) {
  const int rank = call.shape.rank;
  const int dim = rank + call.shape.rotary;
  const int position = sequence.first_position + row - sequence.first_row;
  float* latent = row_of<float>(call.latents, row);
  const Norm& norm = call.layer.latent_norm;
  if (norm.weight != nullptr) normalize(norm, latent, rank, latent);
  rotate_pairs(call, row, latent + rank);
  T* page = page_of<T>(call.pages, sequence, position / kPageTokens);
  scatter<1>(latent, dim, page + latent_offset(position % kPageTokens, dim), kPanelWidth);
}

// values [tokens, kPanelWidth] = the latents' values from `column` on, in whole vectors of tokens.
// Columns past the rank repeat its last.
template <typename T>
void transpose_latents(const T* page, const LatentShape& shape, int tokens, int column,
                       float* values) {
  for (int token = 0; token < tokens; token += kLanes) {
    const T* from = page + latent_offset(token, shape.rank + shape.rotary);
    for (int half = 0; half < kPanelWidth; half += kLanes) {
      Vec square[kLanes];
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) {
        square[i] = load(from + min(column + half + i, shape.rank - 1) * kPanelWidth);
      }
      transpose(square);
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) store(values + (token + i) * kPanelWidth + half, square[i]);
    }
  }
}

template <typename T>
void attend_latent(const LatentCall& call, const QueryBlock& own, const QueryBlock& following,
                   float* scratch) {
  const StepSequence& sequence = *own.sequence;
  const LatentShape& shape = call.shape;
  const int dim = shape.rank + shape.rotary;
  const int query_width = divide_up(dim, kPanelWidth) * kPanelWidth;
  const int width = divide_up(shape.rank, kPanelWidth) * kPanelWidth;
  const int count = own.queries.end - own.queries.begin;
  const auto row_of_query = [&](int i) {
    return sequence.first_row + (own.queries.begin + i) / call.heads;
  };
  const auto head_of_query = [&](int i) { return (own.queries.begin + i) % call.heads; };
  const auto head_row = [&](int i) {
    return head_of_query(i) * (call.rows.end - call.rows.begin) + row_of_query(i) - call.rows.begin;
  };
  const auto scaled = [&](ptrdiff_t i) { return scratch + i * query_width; };
  const auto sums = [&](ptrdiff_t i) { return scaled(count) + i * width; };

  int visible[kMaxQueries] = {};  // How many keys each query sees.
  RunningSoftmax softmax[kMaxQueries];
  alignas(Vec) float scores[kMaxQueries][kPageTokens];  // And then the weights.
  alignas(Vec) float values[kPageTokens * kPanelWidth];
  for (int i = 0; i < count; ++i) {
    const int row = row_of_query(i);
    float* rotary = row_of<float>(call.queries, row) +
                    head_of_query(i) * (shape.plain + shape.rotary) + shape.plain;
    rotate_pairs(call, row, rotary);
    copy_scaled(row_of<float>(call.absorbed, head_row(i)), call.layer.scale, shape.rank, scaled(i));
    copy_scaled(rotary, call.layer.scale, shape.rotary, scaled(i) + shape.rank);
    visible[i] = sequence.first_position + row - sequence.first_row + 1;
    softmax[i] = RunningSoftmax::empty();
  }
  std::memset(sums(0), 0, sizeof(float) * count * width);

  for (int first = 0; first < visible[count - 1]; first += kPageTokens) {
    const int tokens = min(visible[count - 1] - first, kPageTokens);
    const T* page = page_of<T>(call.pages, sequence, first / kPageTokens);
    const T* next = first + kPageTokens < visible[count - 1]
                        ? page_of<T>(call.pages, sequence, first / kPageTokens + 1)
                        : page_of<T>(call.pages, *following.sequence, 0);
    for (ptrdiff_t key = 0; key < tokens; key += kPanelWidth) {
      multiply<Product<LatentValue<T>>>(
          count, {.left = scaled(0),
                  .left_stride = query_width,
                  .right = static_cast<const LatentValue<T>*>(page + key * dim),
                  .right_columns = kPanelWidth,
                  .depth = dim,
                  .sums = &scores[0][key],
                  .sums_stride = kPageTokens,
                  .accumulate = false,
                  .upcoming = next + key * dim});
    }
    for (int i = 0; i < count; ++i) {
      softmax[i].add_page<false>({}, scores[i], {-first, visible[i] - first}, scores[i], sums(i),
                                 width);
    }
    for (int column = 0; column < shape.rank; column += kPanelWidth) {
      transpose_latents(page, shape, tokens, column, values);
      multiply<Product<float>>(count, {.left = scores[0],
                                       .left_stride = kPageTokens,
                                       .right = values,
                                       .right_columns = kPanelWidth,
                                       .depth = tokens,
                                       .sums = sums(0) + column,
                                       .sums_stride = width,
                                       .accumulate = true,
                                       .upcoming = values});
    }
  }

  for (int i = 0; i < count; ++i) {
    write_row(call.mixed, head_row(i), [&](auto* to) {
      copy_scaled(sums(i), 1 / sum_lanes(softmax[i].total), shape.rank, to);
    });
  }
}

}  // namespace warploom::cpu::WARPLOOM_ISA
