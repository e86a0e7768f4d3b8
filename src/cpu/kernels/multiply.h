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
#include "cpu/kernels/simd/factors.h"

namespace warploom::cpu::WARPLOOM_ISA {

inline constexpr int kPanelWidth = 2 * kLanes;
static_assert(kPanelWidth <= kMaxPanelWidth);

// How to multiply by weights or cache of type T. `Left` is the type of the other operand, and one
// step covers kGroup consecutive values of the depth, which fill a lane of a `Vector`.
template <typename T>
struct Multiplier {
  using Left = float;
  using Vector = Vec;
  static constexpr int kGroup = 1;

  static Vec load_right(const T* from) { return load(from); }
  static Vec step(Vec left, Vec right, Vec sum) { return fma(left, right, sum); }
};

#if defined(__AVX512BF16__) || defined(__ARM_FEATURE_BF16_VECTOR_ARITHMETIC)
template <>
struct Multiplier<BFloat16> {
  using Left = BFloat16;
  using Vector = Bits;
  static constexpr int kGroup = 2;

  static Bits load_right(const BFloat16* from) { return read_bytes<Bits>(from); }
  static Vec step(Factor<Bits> left, Bits right, Vec sum) {
#ifdef __AVX512BF16__
    return _mm512_dpbf16_ps(sum, cast_bits<__m512bh>(left), cast_bits<__m512bh>(right));
#else
    // It rounds to odd and flushes subnormals, whatever the thread's mode.
    return with_lane(left.lane, [&]<int kLane> {
      return vbfdotq_laneq_f32(sum, vreinterpretq_bf16_u32(right),
                               vreinterpretq_bf16_u32(left.vector), kLane);
    });
#endif
  }
};
#endif

template <typename T>
using Left = typename Multiplier<T>::Left;
template <typename T>
inline constexpr int kGroup = Multiplier<T>::kGroup;

template <typename T>
inline constexpr size_t kStepBytes = sizeof(T) * kGroup<T> * kPanelWidth;

// Where element [k][column] of a right operand lies: [depth / kGroup][columns][kGroup].
template <typename T>
constexpr ptrdiff_t right_offset(ptrdiff_t k, ptrdiff_t column, ptrdiff_t columns) {
  return (k / kGroup<T> * columns + column) * kGroup<T> + k % kGroup<T>;
}

template <typename T>
struct Product {
  static constexpr int kMostRows = kTileRows;
  static constexpr int kStepDepth = kGroup<T>;

  static constexpr size_t step_bytes() { return kStepBytes<T>; }

  const Left<T>* left;
  ptrdiff_t left_stride;
  const T* right;
  ptrdiff_t right_columns;
  int depth;  // Whole groups.
  float* sums;
  ptrdiff_t sums_stride;
  bool accumulate;
  // What the caller reads next, as large as `right`. It is fetched evenly through the whole
  // product, which keeps memory busy while the later tiles work from the cache. Any address will
  // do.
  const void* upcoming;
};

// Fetches `fetch_step` bytes from `fetch` on for each step of depth.
template <int kRows, typename T>
void multiply_tile(const Product<T>& product, int first_row, uintptr_t fetch, size_t fetch_step) {
  const Left<T>* left = product.left + first_row * product.left_stride;
  const T* right = product.right;
  float* out = product.sums + first_row * product.sums_stride;

  Vec sums[kRows][2];
#pragma GCC unroll 16
  for (int row = 0; row < kRows; ++row) {
    sums[row][0] = product.accumulate ? load(out + row * product.sums_stride) : Vec{};
    sums[row][1] = product.accumulate ? load(out + row * product.sums_stride + kLanes) : Vec{};
  }
  const auto sum_until = [&]<int kSteps>(const Left<T>* end) __attribute__((always_inline)) {
    for (; left != end; left += kSteps * kGroup<T>) {
      prefetch<kSteps * kStepBytes<T>>(fetch);
#pragma GCC unroll 4
      for (int step = 0; step < kSteps; ++step) {
        const auto low = Multiplier<T>::load_right(right);
        const auto high = Multiplier<T>::load_right(right + kLanes * kGroup<T>);
#pragma GCC unroll 16
        for (int row = 0; row < kRows; ++row) {
          const auto factor = load_factor<typename Multiplier<T>::Vector, kSteps>(
              left + row * product.left_stride, step);
          sums[row][0] = Multiplier<T>::step(factor, low, sums[row][0]);
          sums[row][1] = Multiplier<T>::step(factor, high, sums[row][1]);
        }
        right += product.right_columns * kGroup<T>;
      }
      fetch += kSteps * fetch_step;
    }
  };
  const Left<T>* end = left + product.depth;
  if constexpr (kFactorsPerLoad > 1) {
    sum_until.template operator()<kFactorsPerLoad>(end -
                                                   product.depth % (kFactorsPerLoad * kGroup<T>));
  }
  sum_until.template operator()<1>(end);
  const ptrdiff_t out_stride = product.sums_stride;
#pragma GCC unroll 16
  for (int row = 0; row < kRows; ++row) {
    store(out + row * out_stride, sums[row][0]);
    store(out + row * out_stride + kLanes, sums[row][1]);
  }
}

template <int kRows, typename... Args>
void multiply_tile_of(int rows, const Args&... args) {
  if (rows == kRows) return multiply_tile<kRows>(args...);
  if constexpr (kRows > 1) multiply_tile_of<kRows - 1>(rows, args...);
}

// For a Product, or another type that has its constants and a `multiply_tile`.
template <typename AnyProduct>
void multiply(int rows, const AnyProduct& product) {
  const int tiles = divide_up(rows, AnyProduct::kMostRows);
  const size_t fetch_step = (product.step_bytes() + tiles - 1) / tiles;
  auto fetch = reinterpret_cast<uintptr_t>(product.upcoming);
  // Tiles of even height: a last tile of one row would wait on its own two chains.
  const int height = rows / tiles;
  const int taller = rows % tiles;
  for (int tile = 0, row = 0; tile < tiles; ++tile) {
    const int tile_rows = tile < taller ? height + 1 : height;
    multiply_tile_of<AnyProduct::kMostRows>(tile_rows, product, row, fetch, fetch_step);
    row += tile_rows;
    fetch += fetch_step * (product.depth / AnyProduct::kStepDepth);
  }
}

}  // namespace warploom::cpu::WARPLOOM_ISA
