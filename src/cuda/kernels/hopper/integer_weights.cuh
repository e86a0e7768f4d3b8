// A thread's part of integer weights, from shared memory into wgmma's left operand.
#pragma once

#include "cuda/kernels/four_bits.cuh"
#include "cuda/kernels/hopper/wgmma.cuh"

namespace warploom::cuda {

// Four steps of 32 bytes of x.
using ChunkOperand = uint32_t[16];

// clang-format off
#define WL_NAMES_8 "%6,%7,%8,%9"
#define WL_WORDS_8(i) "+r"(d[i]), "+r"(d[i + 1]), "+r"(d[i + 2]), "+r"(d[i + 3])
#define WL_WORDS_16(i) WL_WORDS_8(i), WL_WORDS_8(i + 4)
#define WL_WORDS_32(i) WL_WORDS_16(i), WL_WORDS_16(i + 8)
#define WL_WORDS_64(i) WL_WORDS_32(i), WL_WORDS_32(i + 16)
#define WL_WORDS_128(i) WL_WORDS_64(i), WL_WORDS_64(i + 32)
#define WL_WORDS_256(i) WL_WORDS_128(i), WL_WORDS_128(i + 64)
#define WL_ADD_TO_WORDS(n, form, tail)                                                     \
  asm volatile("{ .reg .pred add; setp.ne.b32 add, %5, 0;"                                 \
               "  wgmma.mma_async.sync.aligned.m64n" #n form                               \
               "  {" WL_NAMES_##n "}, {%0, %1, %2, %3}, %4, add" tail "; }"                \
               : "+r"(a[0]), "+r"(a[1]), "+r"(a[2]), "+r"(a[3]), "+l"(b), "+r"(add), WL_WORDS_##n(0))
#define WL_ADD_TO_WORDS_IF(n)                                \
  if constexpr (kCount == n / 2) {                           \
    if constexpr (std::is_same_v<T, int8_t>) {               \
      WL_ADD_TO_WORDS(n, "k32.s32.s8.s8", "");               \
    } else if constexpr (kIsHalf<T>) {                       \
      WL_ADD_TO_WORDS(n, "k16.f32.f16.f16", ", 1, 1, 0");    \
    } else {                                                 \
      WL_ADD_TO_WORDS(n, "k16.f32.bf16.bf16", ", 1, 1, 0");  \
    }                                                        \
  }

// d += A B^T, as `multiply` takes them. The sums are the bits of floats, or for INT8 integers.
template <typename T, int kCount>
__device__ void add_to_words(uint32_t (&d)[kCount], uint32_t* a, uint64_t b) {
  int add = 1;
  WL_ADD_TO_WORDS_IF(8) WL_ADD_TO_WORDS_IF(16) WL_ADD_TO_WORDS_IF(32)
  WL_ADD_TO_WORDS_IF(64) WL_ADD_TO_WORDS_IF(128) WL_ADD_TO_WORDS_IF(256)
}
// clang-format on

// Both classes `fetch` a chunk while the one before is still to be unfolded. `slot` is the run's
// part of a stage of kChunks, and `chunk` counts from an even one.

template <typename T, int kChunks>
class Int4Weights {
 public:
  using Operand = T;

  __device__ explicit Int4Weights(const IntegerGemmParams& p)
      : scale_bytes_(warp_uniform(p.scale_bytes)),
        own_codes_(opaque(p.scale_bytes + threadIdx.x % 128 * 16)) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      own_scales_[i] =
          opaque((i >> p.scale_shift) * IntegerLayout::kScaleBytes + threadIdx.x % 128 / 4 * 8);
    }
  }

  __device__ void fetch(uint32_t slot, int chunk) {
    const bool has_scales = chunk % 2 == 0;
    const uint32_t pair = slot + chunk % kChunks / 2 * (2 * kChunkBytes + scale_bytes_);
    const uint32_t codes =
        kChunks == 1 && !has_scales ? slot - scale_bytes_ : pair + chunk % 2 * kChunkBytes;
    codes_[chunk % 2] = in_shared<uint4>(codes + own_codes_);
#pragma unroll
    for (int i = 0; has_scales && i < 4; ++i) {
      fetched_scales_[i] = in_shared<uint2>(pair + own_scales_[i]);
    }
  }

  // Between the two: what `fetch` would overwrite.
  __device__ void hold(int chunk) {
    scales_[0] = fetched_scales_[chunk % 2 * 2];
    scales_[1] = fetched_scales_[chunk % 2 * 2 + 1];
  }

  __device__ void unfold(int chunk, ChunkOperand& a) const {
    const uint4 codes = codes_[chunk % 2];
    unfold_word(codes.x, scales_[0].x, a);
    unfold_word(codes.y, scales_[0].y, a + 1);
    unfold_word(codes.z, scales_[1].x, a + 8);
    unfold_word(codes.w, scales_[1].y, a + 9);
  }

 private:
  static constexpr int kChunkBytes = IntegerLayout::kInt4Bytes;

  __device__ static void unfold_word(uint32_t codes, uint32_t scale_and_zero, uint32_t* a) {
#pragma unroll
    for (int i = 0; i < 4; ++i) a[2 * i] = int4_pair<T>(codes >> 4 * i, scale_and_zero);
  }

  int scale_bytes_;
  int own_codes_;  // These two are from the start of a pair of chunks.
  int own_scales_[4];
  uint4 codes_[2];
  uint2 fetched_scales_[4];
  uint2 scales_[2];
};

// They need no unfolding, and go straight to where wgmma reads them.
template <int kChunks>
class Int8Weights {
 public:
  using Operand = int8_t;

  __device__ explicit Int8Weights(const IntegerGemmParams&) {}

  __device__ void fetch(uint32_t slot, int chunk) {
    codes_[chunk % 2] = slot + chunk % kChunks * IntegerLayout::kInt8Bytes + threadIdx.x % 128 * 16;
  }
  __device__ void hold(int) {}

  __device__ void unfold(int chunk, ChunkOperand& a) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint4 words = in_shared<uint4>(codes_[chunk % 2] + i * 128 * 16);
      a[4 * i] = words.x, a[4 * i + 1] = words.y, a[4 * i + 2] = words.z, a[4 * i + 3] = words.w;
    }
  }

 private:
  uint32_t codes_[2];
};

}  // namespace warploom::cuda
