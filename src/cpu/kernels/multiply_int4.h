// The product of INT8 inputs and a panel of INT4 weights.
//
//   sums [rows, kPanelWidth] += left [rows, depth] x right [depth, kPanelWidth]
//
// Work:   tiles of rows keep one run's integer sums in registers. A run is the 32 or 64 places that
//         share both a group of the weights and a block of the inputs. Codes are multiplied as they
//         are, and a sum starts from the zero times the inputs' negated total.
// Order:  a run's sum is exact, whichever instructions find it. It is multiplied by the product of
//         the two scales, and runs are added left to right.
#pragma once

#include "cpu/kernels/multiply_int8.h"

namespace warploom::cpu::WARPLOOM_ISA {

static_assert(kInt8Block == 2 * kInt4Unit);

// A NibbleDot adds the products of kInt8Group inputs and as many codes to each lane. A unit's Sum
// comes from `open`, and `close` returns it to the run's.

// For a Dot that sums in 32 bits, and takes codes as they are.
template <typename Dot, int kRows = kLanes / 2>
struct WideNibbleDot {
  using Sum = Ints;
  static constexpr int kMostRows = kRows;

  static Sum open(Ints run) { return run; }
  static Sum step(Factor<Ints> inputs, Ints codes, Sum sum) {
    return Dot::step(inputs, codes, sum);
  }
  static Ints close(Sum sum, Ints) { return sum; }
};

#if defined(__ARM_FEATURE_DOTPROD)

using BaseNibbleDot = WideNibbleDot<BaseDot, 4>;  // More rows run short of registers.

#elif defined(__aarch64__)

// Each byte of a lane has its own sum of 16 bits, which holds a unit's 8 * 15 * 127.
struct BaseNibbleDot {
  struct Sum {
    Shorts low;
    Shorts high;
  };
  static constexpr int kMostRows = 3;

  static Sum open(Ints) { return {Shorts{}, Shorts{}}; }
  static Sum step(Ints inputs, Ints codes, Sum sum) {
    const int8x16_t x = vreinterpretq_s8_s32(inputs);
    const int8x16_t y = vreinterpretq_s8_s32(codes);
    return {vmlal_s8(sum.low, vget_low_s8(x), vget_low_s8(y)), vmlal_high_s8(sum.high, x, y)};
  }
  static Ints close(Sum sum, Ints run) { return vpadalq_s16(run, vpaddq_s16(sum.low, sum.high)); }
};

#else

// Half a unit's products fit in 16 bits: 16 * 15 * 127.
struct BaseNibbleDot {
  using Sum = Shorts;
  static constexpr int kMostRows = kLanes / 2;

  static Sum open(Ints) { return Sum{}; }
  static Sum step(Ints inputs, Ints codes, Sum sum) {
    sum += dot_bytes(inputs, codes);
#ifdef __AVX2__
    asm("" : "+v"(sum));  // Or GCC puts off the additions, and runs out of registers.
#endif
    return sum;
  }
  static Ints close(Sum sum, Ints run) {
    return run + dot_halves(cast_bits<Ints>(sum), 0x10001 + Ints{});
  }
};

#endif

inline constexpr int kInt4HeaderBytes = kInt4GroupBytes * kPanelWidth;
inline constexpr int kSpreadHeaderBytes = 2 * sizeof(Ints);  // Which keeps the codes aligned.

// With kSpread, the codes are as `spread_codes` leaves them.
template <typename Dot, bool kSpread>
struct Int4Product {
  static constexpr int kMostRows = Dot::kMostRows;
  static constexpr int kStepDepth = kNibbleGroup;
  static constexpr size_t kCodeBytes = kNibbleGroup * kPanelWidth / 2;  // Of a step, as packed.
  static constexpr size_t kMostStepBytes = kCodeBytes + kInt4HeaderBytes * kStepDepth / kInt4Unit;

  size_t step_bytes() const { return kCodeBytes + divide_up(kInt4HeaderBytes * kStepDepth, group); }

  const int8_t* left;        // At the start of a block.
  const InputBlock* blocks;  // Of `left`.
  ptrdiff_t left_stride;
  const std::byte* header;  // Of the first place's group.
  const std::byte* right;   // The first place's codes.
  int group;
  int skipped;  // The places of that group before the first.
  int depth;    // Whole units.
  float* sums;
  const void* upcoming;  // As a Product's.
};

// What a vector of outputs has for one group.
struct Int4Group {
  Vec scale;
  Ints zero;
};

inline Int4Group read_group(const std::byte* header, int column) {
  const Bits high = widen(read_bytes<HalfBits>(header + 2 * column));
  const Bits low = widen(widen(read_bytes<ByteBits>(header + 2 * kPanelWidth + column)));
  return {cast_bits<Vec>(high << 16 | (low & 0xf0U) << 8), cast_bits<Ints>(low & 0xfU)};
}

inline Ints half_of_codes(const std::byte* pairs, int half) {
  return read_bytes<Ints>(pairs) >> (4 * half) & 0x0f0f0f0f;
}

// Gives each code a byte: a vector of pairs becomes one of low halves and one of high. The headers
// between the groups stay.
template <typename Dot>
void spread_codes(const Int4Product<Dot, true>& product, std::byte* to) {
  const std::byte* from = product.right;
  for (int place = 0, group_end = product.group - product.skipped; place < product.depth;
       place += kInt4Unit) {
    if (place == group_end) {
      std::memcpy(to, from, kInt4HeaderBytes);
      from += kInt4HeaderBytes;
      to += kSpreadHeaderBytes;
      group_end += product.group;
    }
#pragma GCC unroll 8
    for (int i = 0; i < kInt4Unit / kInt8Group; ++i, from += sizeof(Ints)) {
      const Ints halves[2] = {half_of_codes(from, 0), half_of_codes(from, 1)};
      std::memcpy(to, &halves[0], sizeof(Ints));
      std::memcpy(to + sizeof(Ints), &halves[1], sizeof(Ints));
      to += sizeof(halves);
    }
  }
}

template <int kRows, typename Dot, bool kSpread>
void multiply_tile(const Int4Product<Dot, kSpread>& product, int first_row, uintptr_t fetch,
                   size_t fetch_step) {
  constexpr size_t kSideBytes = (kSpread ? 2 : 1) * sizeof(Ints);
  const ptrdiff_t stride = product.left_stride;
  const ptrdiff_t block_stride = stride / kInt8Block;
  const int8_t* left = product.left + first_row * stride;
  const InputBlock* blocks = product.blocks + first_row * block_stride;
  const std::byte* header = product.header;
  const std::byte* right = product.right;
  float* sums = product.sums + first_row * kPanelWidth;
  const int depth = product.depth;
  const int group = product.group;

  for (int place = 0, group_end = group - product.skipped; place < depth;) {
    if (place == group_end) {
      header = right;
      right += kSpread ? kSpreadHeaderBytes : kInt4HeaderBytes;
      group_end += group;
    }
    const InputBlock* block = blocks + place / kInt8Block;
    const bool is_second = place % kInt8Block != 0;
    const bool is_whole = !is_second && min(group_end, depth) - place >= kInt8Block;
    const int places = is_whole ? kInt8Block : kInt4Unit;
    place += places;

    Ints dots[kRows][2];
#pragma GCC unroll 2
    for (int side = 0; side < 2; ++side) {
      // It stands in the halves of a lane whose units the run has.
      const Ints low = read_group(header, side * kLanes).zero;
      const Ints zero = is_whole ? low << 16 | low : is_second ? low << 16 : low;
#pragma GCC unroll 8
      for (int row = 0; row < kRows; ++row) {
        const auto totals = read_bytes<int32_t>(block[row * block_stride].negated_totals);
        dots[row][side] = dot_halves(zero, totals + Ints{});
      }
    }
    const int8_t* run_end = left + places;
#pragma GCC unroll 1
    do {
      typename Dot::Sum parts[kRows][2];
#pragma GCC unroll 16
      for (int i = 0; i < 2 * kRows; ++i) parts[i / 2][i % 2] = Dot::open(dots[i / 2][i % 2]);
#pragma GCC unroll 4
      for (int step = 0; step < kInt4Unit / kNibbleGroup; ++step) {
        prefetch<Int4Product<Dot, kSpread>::kMostStepBytes>(fetch);
#pragma GCC unroll 2
        for (int half = 0; half < 2; ++half) {
          const auto codes_at = [half](const std::byte* from) {
            return kSpread ? read_bytes<Ints>(from + half * sizeof(Ints))
                           : half_of_codes(from, half);
          };
          const Ints low = codes_at(right);
          const Ints high = codes_at(right + kSideBytes);
#pragma GCC unroll 8
          for (int row = 0; row < kRows; ++row) {
            const auto inputs =
                load_factor<Ints, kInt4Unit / kInt8Group>(left + row * stride, 2 * step + half);
            parts[row][0] = Dot::step(inputs, low, parts[row][0]);
            parts[row][1] = Dot::step(inputs, high, parts[row][1]);
          }
        }
        right += 2 * kSideBytes;
        fetch += fetch_step;
      }
      left += kInt4Unit;
#pragma GCC unroll 16
      for (int i = 0; i < 2 * kRows; ++i) {
        dots[i / 2][i % 2] = Dot::close(parts[i / 2][i % 2], dots[i / 2][i % 2]);
      }
    } while (left != run_end);

    const Vec scales[2] = {read_group(header, 0).scale, read_group(header, kLanes).scale};
#pragma GCC unroll 8
    for (int row = 0; row < kRows; ++row) {
      const float scale = block[row * block_stride].scale;
      add_block(dots[row][0], scales[0] * scale, sums + row * kPanelWidth);
      add_block(dots[row][1], scales[1] * scale, sums + row * kPanelWidth + kLanes);
    }
  }
}

}  // namespace warploom::cpu::WARPLOOM_ISA
