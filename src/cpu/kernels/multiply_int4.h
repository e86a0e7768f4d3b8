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

using Shorts = int16_t __attribute__((vector_size(kLanes * 4)));

// For each lane: the sum of the products of its two signed halves, and the two 16-bit sums of the
// products of neighbouring bytes.
#if defined(__AVX512F__)
inline Ints dot_halves(Ints a, Ints b) {
  return cast_bits<Ints>(_mm512_madd_epi16(cast_bits<__m512i>(a), cast_bits<__m512i>(b)));
}
inline Shorts dot_bytes(Ints inputs, Ints codes) {
  return cast_bits<Shorts>(
      _mm512_maddubs_epi16(cast_bits<__m512i>(codes), cast_bits<__m512i>(inputs)));
}
#elif defined(__AVX2__)
inline Ints dot_halves(Ints a, Ints b) {
  return cast_bits<Ints>(_mm256_madd_epi16(cast_bits<__m256i>(a), cast_bits<__m256i>(b)));
}
inline Shorts dot_bytes(Ints inputs, Ints codes) {
  return cast_bits<Shorts>(
      _mm256_maddubs_epi16(cast_bits<__m256i>(codes), cast_bits<__m256i>(inputs)));
}
#else
inline Ints dot_halves(Ints a, Ints b) {
  return (a << 16 >> 16) * (b << 16 >> 16) + (a >> 16) * (b >> 16);
}
inline Shorts dot_bytes(Ints inputs, Ints codes) {
  const auto a = cast_bits<Shorts>(inputs);
  const auto b = cast_bits<Shorts>(codes);
  return (a << 8 >> 8) * (b & 0xff) + (a >> 8) * (b >> 8);
}
#endif

// A NibbleDot adds the products of kNibbleGroup inputs and as many codes to each lane. Both come as
// two vectors of bytes.

#ifdef __AVX2__
struct VnniNibbleDot {
  static Ints step(const Ints (&inputs)[2], const Ints (&codes)[2], Ints sum) {
    return VnniDot::step(inputs[1], codes[1], VnniDot::step(inputs[0], codes[0], sum));
  }
};
#endif

struct BaseNibbleDot {
  static Ints step(const Ints (&inputs)[2], const Ints (&codes)[2], Ints sum) {
    const Shorts halves = dot_bytes(inputs[0], codes[0]) + dot_bytes(inputs[1], codes[1]);
    return sum + dot_halves(cast_bits<Ints>(halves), 0x10001 + Ints{});
  }
};

inline constexpr int kInt4HeaderBytes = kInt4GroupBytes * kPanelWidth;

template <typename Dot>
struct Int4Product {
  static constexpr int kMostRows = kLanes / 2;
  static constexpr int kStepDepth = kNibbleGroup;
  static constexpr size_t kCodeBytes = kNibbleGroup * kPanelWidth / 2;  // Of a step.
  static constexpr size_t kMostStepBytes = kCodeBytes + kInt4HeaderBytes * kStepDepth / kInt4Unit;

  size_t step_bytes() const { return kCodeBytes + divide_up(kInt4HeaderBytes * kStepDepth, group); }

  const int8_t* left;        // At the start of a block.
  const InputBlock* blocks;  // Of `left`.
  ptrdiff_t left_stride;
  const std::byte* header;  // Of the first place's group.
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

template <int kRows, typename Dot>
void multiply_tile(const Int4Product<Dot>& product, int first_row, uintptr_t fetch,
                   size_t fetch_step) {
  constexpr size_t kBytes = Int4Product<Dot>::kCodeBytes;
  const ptrdiff_t stride = product.left_stride;
  const ptrdiff_t block_stride = stride / kInt8Block;
  const int8_t* left = product.left + first_row * stride;
  const InputBlock* blocks = product.blocks + first_row * block_stride;
  const std::byte* header = product.header;
  const std::byte* right = header + kInt4HeaderBytes + product.skipped * (kPanelWidth / 2);
  float* sums = product.sums + first_row * kPanelWidth;
  const int depth = product.depth;
  const int group = product.group;

  for (int place = 0, group_end = group - product.skipped; place < depth;) {
    if (place == group_end) {
      header = right;
      right += kInt4HeaderBytes;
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
    const int8_t* stop = left + places;
#pragma GCC unroll 1
    do {
      prefetch<Int4Product<Dot>::kMostStepBytes>(fetch);
      Ints codes[2][2];
#pragma GCC unroll 2
      for (int side = 0; side < 2; ++side) {
        const auto pairs = read_bytes<Ints>(right + side * kBytes / 2);
        codes[side][0] = pairs & 0x0f0f0f0f;
        codes[side][1] = pairs >> 4 & 0x0f0f0f0f;
      }
#pragma GCC unroll 8
      for (int row = 0; row < kRows; ++row) {
        const Ints inputs[2] = {read_bytes<int32_t>(left + row * stride) + Ints{},
                                read_bytes<int32_t>(left + row * stride + kInt8Group) + Ints{}};
        dots[row][0] = Dot::step(inputs, codes[0], dots[row][0]);
        dots[row][1] = Dot::step(inputs, codes[1], dots[row][1]);
      }
      right += kBytes;
      fetch += fetch_step;
      left += kNibbleGroup;
    } while (left != stop);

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
