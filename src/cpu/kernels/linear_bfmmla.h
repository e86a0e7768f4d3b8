// The products of linear layers with Arm's BFMMLA, which does the work of two BFDOT: a square of
// two rows by two columns, four deep.
//
// Work:   tiles of pairs of rows. Both operands lie as BFDOT takes them, and are paired in
//         registers, so one layout serves few rows and many.
// Order:  the architecture defines it as two steps of BFDOT, so the bits are those of multiply.h.
// Hazard: an odd last row is paired with a spare one (see kSpareRows), whose sums are written too.
#pragma once

#include "cpu/kernels/multiply.h"

namespace warploom::cpu::WARPLOOM_ISA {

inline constexpr int kBfmmlaDepth = sizeof(Vec) / sizeof(BFloat16);  // One load of a row.
static_assert(kMaxLinearRows % 2 == 0);

// Its rows are pairs. `right` and `sums` are one panel wide, and the depth is whole steps.
struct PairedProduct : Product<BFloat16> {
  static constexpr int kMostRows = kTileRows / 2;
  static constexpr int kStepDepth = kBfmmlaDepth;

  static constexpr size_t step_bytes() { return sizeof(BFloat16) * kStepDepth * kPanelWidth; }
};

// The low halves of both, or the high ones. It turns two rows into two squares, and back.
inline Vec join_halves(Vec a, Vec b, int half) {
  const float64x2_t x = vreinterpretq_f64_f32(a);
  const float64x2_t y = vreinterpretq_f64_f32(b);
  return vreinterpretq_f32_f64(half == 0 ? vzip1q_f64(x, y) : vzip2q_f64(x, y));
}

template <int kPairs>
void multiply_tile(const PairedProduct& product, int first_pair, uintptr_t fetch,
                   size_t fetch_step) {
  constexpr int kSquares = kPanelWidth / 2;
  const ptrdiff_t stride = product.left_stride;
  const BFloat16* left = product.left + 2 * first_pair * stride;
  const BFloat16* right = product.right;
  float* out = product.sums + 2 * first_pair * kPanelWidth;
  const auto upper_row = [out](int pair, int square) {
    return out + 2 * pair * kPanelWidth + square / 2 * kLanes;
  };

  Vec sums[kPairs][kSquares];
#pragma GCC unroll 16
  for (int i = 0; i < kPairs * kSquares; ++i) {
    const float* from = upper_row(i / kSquares, i % kSquares);
    sums[i / kSquares][i % kSquares] =
        product.accumulate ? join_halves(load(from), load(from + kPanelWidth), i % 2) : Vec{};
  }
  for (const BFloat16* end = left + product.depth; left != end; left += kBfmmlaDepth) {
    prefetch<PairedProduct::step_bytes()>(fetch);
#pragma GCC unroll 2
    for (int half = 0; half < 2; ++half, right += kBfmmlaDepth / 2 * kPanelWidth) {
      Bits columns[kSquares];
#pragma GCC unroll 2
      for (int square = 0; square < kSquares; square += 2) {
        const auto first = read_bytes<Bits>(right + square * kLanes);
        const auto second = read_bytes<Bits>(right + square * kLanes + 2 * kPanelWidth);
        columns[square] = vzip1q_u32(first, second);
        columns[square + 1] = vzip2q_u32(first, second);
      }
#pragma GCC unroll 4
      for (int pair = 0; pair < kPairs; ++pair) {
        const Vec rows = join_halves(read_bytes<Vec>(left + 2 * pair * stride),
                                     read_bytes<Vec>(left + (2 * pair + 1) * stride), half);
#pragma GCC unroll 4
        for (int square = 0; square < kSquares; ++square) {
          sums[pair][square] = vbfmmlaq_f32(sums[pair][square], vreinterpretq_bf16_f32(rows),
                                            vreinterpretq_bf16_u32(columns[square]));
        }
      }
    }
    fetch += fetch_step;
  }
#pragma GCC unroll 4
  for (int pair = 0; pair < kPairs; ++pair) {
#pragma GCC unroll 4
    for (int square = 0; square < kSquares; ++square) {
      const Vec* both = &sums[pair][square / 2 * 2];
      store(upper_row(pair, square) + square % 2 * kPanelWidth,
            join_halves(both[0], both[1], square % 2));
    }
  }
}

inline void multiply_with_bfmmla(int rows, const Product<BFloat16>& product) {
  constexpr int kFewestRows = 6;  // Below, pairing the weights costs as much as it saves.
  if (rows < kFewestRows) return multiply(rows, product);
  multiply(divide_up(rows, 2), PairedProduct{product});
}

}  // namespace warploom::cpu::WARPLOOM_ISA
