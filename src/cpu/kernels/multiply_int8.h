// The product of INT8 inputs and a panel of INT8 weights.
//
//   sums [rows, kPanelWidth] += scale of each block * (left [rows, depth] x right [depth,
//   kPanelWidth])
//
// Work:   tiles of rows keep one block's integer sums in registers.
// Order:  a block's sum is exact, whichever instructions find it. Blocks are added left to right.
#pragma once

#include "cpu/kernels/multiply.h"

namespace warploom::cpu::WARPLOOM_ISA {

// A Dot adds the products of kInt8Group signed inputs and as many packed weights to each lane.
// `prepare` is done once for all rows of a tile.

#ifdef __AVX2__

// In assembly, as the compiler's flags leave VNNI out: see Extensions.
struct VnniDot {
  static constexpr int kMostRows = kTileRows;

  static int32_t start(const InputBlock& block) { return block.correction; }
  static Ints prepare(Ints weights) { return weights; }
  static Ints step(Ints inputs, Ints weights, Ints sum) {
#ifdef __AVX512F__
    asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(inputs));
#else
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(weights), "x"(inputs));
#endif
    return sum;
  }
};

// Sums pairs in 16 bits, which 255 * 127 * 2 would overflow. So the weights lose their offset, and
// give their signs to the inputs.
struct BaseDot {
  static constexpr int kMostRows = 4;

  static int32_t start(const InputBlock&) { return 0; }
#ifdef __AVX512F__
  static __m512i prepare(Ints weights) {
    return cast_bits<__m512i>(weights) ^ _mm512_set1_epi8(-128);
  }
  static Ints step(Ints inputs, __m512i weights, Ints sum) {
    const auto bytes = cast_bits<__m512i>(inputs);
    const __m512i flipped =
        _mm512_mask_sub_epi8(bytes, _mm512_movepi8_mask(weights), __m512i{}, bytes);
    const __m512i pairs = _mm512_maddubs_epi16(_mm512_abs_epi8(weights), flipped);
    return sum + cast_bits<Ints>(_mm512_madd_epi16(pairs, _mm512_set1_epi16(1)));
  }
#else
  static __m256i prepare(Ints weights) {
    return cast_bits<__m256i>(weights) ^ _mm256_set1_epi8(-128);
  }
  static Ints step(Ints inputs, __m256i weights, Ints sum) {
    const __m256i flipped = _mm256_sign_epi8(cast_bits<__m256i>(inputs), weights);
    const __m256i pairs = _mm256_maddubs_epi16(_mm256_abs_epi8(weights), flipped);
    return sum + cast_bits<Ints>(_mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
  }
#endif
};

#elif defined(__aarch64__)

// Arm multiplies signed by signed, so the weights lose their offset.
struct BaseDot {
  static int32_t start(const InputBlock&) { return 0; }
  static Ints prepare(Ints weights) { return weights ^ ~0x7f7f7f7f; }
#ifdef __ARM_FEATURE_DOTPROD
  static constexpr int kMostRows = kTileRows;

  static Ints step(Factor<Ints> inputs, Ints weights, Ints sum) {
    return with_lane(inputs.lane, [&]<int kLane> {
      return vdotq_laneq_s32(sum, vreinterpretq_s8_s32(weights),
                             vreinterpretq_s8_s32(inputs.vector), kLane);
    });
  }
#else
  static constexpr int kMostRows = 4;

  // A pair's sum fits in 16 bits, as no input is -128.
  static Ints step(Ints inputs, Ints weights, Ints sum) {
    return vpadalq_s16(sum, dot_bytes(inputs, weights));
  }
#endif
};

#else

// Even and odd bytes are multiplied in 16 bits, where the sum of two products still fits.
struct BaseDot {
  static constexpr int kMostRows = 2;

  static int32_t start(const InputBlock&) { return 0; }
  static Ints prepare(Ints weights) {
    return cast_bits<Ints>(cast_bits<Bits>(weights) ^ 0x80808080U);
  }
  static Ints step(Ints inputs, Ints weights, Ints sum) {
    const auto a = cast_bits<Shorts>(inputs);
    const auto b = cast_bits<Shorts>(weights);
    const auto pairs = cast_bits<Ints>((a << 8 >> 8) * (b << 8 >> 8) + (a >> 8) * (b >> 8));
    return sum + (pairs << 16 >> 16) + (pairs >> 16);
  }
};

#endif

template <typename Dot>
struct Int8Product {
  static constexpr int kMostRows = Dot::kMostRows;
  static constexpr int kStepDepth = kInt8Group;

  static constexpr size_t step_bytes() { return kInt8Group * kPanelWidth; }

  const int8_t* left;
  const InputBlock* blocks;  // Of `left`.
  ptrdiff_t left_stride;
  const uint8_t* right;
  int depth;  // Whole blocks.
  float* sums;
  const void* upcoming;  // As a Product's.
};

inline void add_block(Ints dots, Vec scale, float* sums) {
  store(sums, fma(__builtin_convertvector(dots, Vec), scale, load(sums)));
}

template <int kRows, typename Dot>
void multiply_tile(const Int8Product<Dot>& product, int first_row, uintptr_t fetch,
                   size_t fetch_step) {
  constexpr int kSteps = kFactorsPerLoad;
  constexpr size_t kBytes = Int8Product<Dot>::step_bytes();
  const ptrdiff_t stride = product.left_stride;
  const ptrdiff_t block_stride = stride / kInt8Block;
  const int8_t* left = product.left + first_row * stride;
  const InputBlock* block = product.blocks + first_row * block_stride;
  const uint8_t* right = product.right;
  float* sums = product.sums + first_row * kPanelWidth;

  for (const int8_t* end = left + product.depth; left != end; ++block) {
    Ints dots[kRows][2];
#pragma GCC unroll 16
    for (int row = 0; row < kRows; ++row) {
      dots[row][0] = dots[row][1] = Dot::start(block[row * block_stride]) + Ints{};
    }
#pragma GCC unroll 1
    for (const int8_t* stop = left + kInt8Block; left != stop; left += kSteps * kInt8Group) {
      prefetch<kSteps * kBytes>(fetch);
#pragma GCC unroll 4
      for (int step = 0; step < kSteps; ++step, right += kBytes) {
        const auto low = Dot::prepare(read_bytes<Ints>(right));
        const auto high = Dot::prepare(read_bytes<Ints>(right + kBytes / 2));
#pragma GCC unroll 16
        for (int row = 0; row < kRows; ++row) {
          const auto inputs = load_factor<Ints, kSteps>(left + row * stride, step);
          dots[row][0] = Dot::step(inputs, low, dots[row][0]);
          dots[row][1] = Dot::step(inputs, high, dots[row][1]);
        }
      }
      fetch += kSteps * fetch_step;
    }
#pragma GCC unroll 16
    for (int row = 0; row < kRows; ++row) {
      const Vec scale = splat(block[row * block_stride].scale);
      add_block(dots[row][0], scale, sums + row * kPanelWidth);
      add_block(dots[row][1], scale, sums + row * kPanelWidth + kLanes);
    }
  }
}

}  // namespace warploom::cpu::WARPLOOM_ISA
