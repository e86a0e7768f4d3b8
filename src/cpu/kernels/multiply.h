// The one matrix product, behind linear layers and both halves of attention.
//
//   sums [rows, kPanelWidth] (+)= left [rows, depth] x right [depth, kPanelWidth]
//
// Work:   tiles of up to kTileRows rows keep their sums in registers. A vector of `right` is
//         widened once for all rows of a tile.
// Order:  each sum is one chain over the depth, in one lane. Neither the number of rows nor a cut
//         of the depth into several calls changes a bit.
#pragma once

#include "cpu/kernels.h"
#include "cpu/kernels/simd.h"

namespace warploom::cpu::WARPLOOM_ISA {

inline constexpr int kPanelWidth = 2 * kLanes;
static_assert(kPanelWidth <= kMaxPanelWidth);

template <typename Left, typename Right>
struct Product {
  const Left* left;
  ptrdiff_t left_stride;
  const Right* right;
  ptrdiff_t right_stride;
  int depth;
  float* sums;
  ptrdiff_t sums_stride;
  bool accumulate;
  // What the caller reads next, as large as `right`. It is fetched evenly through the whole
  // product, which keeps memory busy while the later tiles work from the cache. Any address will
  // do.
  const void* upcoming;
};

// Fetches `fetch_step` bytes from `fetch` on for each step of depth.
template <int kRows, typename Left, typename Right>
void multiply_tile(const Product<Left, Right>& product, int first_row, uintptr_t fetch,
                   size_t fetch_step) {
  const Left* left = product.left + first_row * product.left_stride;
  const Right* right = product.right;
  float* out = product.sums + first_row * product.sums_stride;

  Vec sums[kRows][2];
#pragma GCC unroll 16
  for (int row = 0; row < kRows; ++row) {
    sums[row][0] = product.accumulate ? load(out + row * product.sums_stride) : Vec{};
    sums[row][1] = product.accumulate ? load(out + row * product.sums_stride + kLanes) : Vec{};
  }
  for (const Left* end = left + product.depth; left != end; ++left) {
    // NOLINTBEGIN(performance-no-int-to-ptr): these may lie past the end of any object.
    __builtin_prefetch(reinterpret_cast<const void*>(fetch), 0, 2);
    if constexpr (kPanelWidth * sizeof(Right) > 64) {
      __builtin_prefetch(reinterpret_cast<const void*>(fetch + 64), 0, 2);
    }
    // NOLINTEND(performance-no-int-to-ptr)
    const auto low = load(right);
    const auto high = load(right + kLanes);
#pragma GCC unroll 16
    for (int row = 0; row < kRows; ++row) {
      const auto factor = broadcast(left + row * product.left_stride);
      sums[row][0] = fma(factor, low, sums[row][0]);
      sums[row][1] = fma(factor, high, sums[row][1]);
    }
    right += product.right_stride;
    fetch += fetch_step;
  }
  const ptrdiff_t out_stride = product.sums_stride;
#pragma GCC unroll 16
  for (int row = 0; row < kRows; ++row) {
    store(out + row * out_stride, sums[row][0]);
    store(out + row * out_stride + kLanes, sums[row][1]);
  }
}

template <int kRows = kTileRows, typename... Args>
void multiply_tile_of(int rows, const Args&... args) {
  if (rows == kRows) return multiply_tile<kRows>(args...);
  if constexpr (kRows > 1) multiply_tile_of<kRows - 1>(rows, args...);
}

template <typename Left, typename Right>
void multiply(int rows, const Product<Left, Right>& product) {
  const int tiles = (rows + kTileRows - 1) / kTileRows;
  const size_t fetch_step = (kPanelWidth * sizeof(Right) + tiles - 1) / tiles;
  auto fetch = reinterpret_cast<uintptr_t>(product.upcoming);
  // Tiles of even height: a last tile of one row would wait on its own two chains.
  const int height = rows / tiles;
  const int taller = rows % tiles;
  for (int tile = 0, row = 0; tile < tiles; ++tile) {
    const int tile_rows = tile < taller ? height + 1 : height;
    multiply_tile_of(tile_rows, product, row, fetch, fetch_step);
    row += tile_rows;
    fetch += fetch_step * product.depth;
  }
}

}  // namespace warploom::cpu::WARPLOOM_ISA
