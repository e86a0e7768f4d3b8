// One head's K or V in one page of the cache.
//
// A chunk is 8 neighbouring values of a token, and its twin is the chunk half a head on.
//
//   16-bit  head_dim / 64 blocks of [64 tokens, 64 values], with wgmma's 128-byte swizzle, so
//           that a plain bulk copy loads them.
//   FP8     rows of 128 bytes, swizzled alike. Each 16 bytes hold a chunk and its twin, in
//           alternating pairs. With head_dim 64, token t + 32 shares the row of token t. The
//           tokens' FP16 scales follow.
//
// In every 32 columns, pair 4a + b is stored as pair 4b + a. The pairs that a tensor core product
// gives one thread are then neighbours in q and in the output.
#pragma once

#include "cuda/kernels/codes.cuh"
#include "cuda/kernels/head.cuh"

namespace warploom::cuda {

template <int kDim, bool kFloat8>
struct CacheLayout {
  static constexpr int kBytes = cached_head_bytes(kDim, kFloat8 ? DType::kFloat8 : DType::kFloat16);
  static constexpr int kTwin = kDim / 16;  // In chunks.
  static constexpr int kBlocks = kFloat8 ? 1 : kDim / 64;
  static constexpr int kBlockRows = kFloat8 ? kDim / 2 : kPageTokens;
  static constexpr int kBlockBytes = 128 * kBlockRows;
  static constexpr int kScales = kBlockBytes;  // Where they start.
  static constexpr int kScaleBytes = kBytes - kBlocks * kBlockBytes;

  // In FP8, `chunk` is under kTwin. Offsets combine by XOR, if their tokens and chunks do.
  __device__ static constexpr int offset(unsigned token, unsigned chunk) {
    const unsigned place = kFloat8 ? token / kBlockRows * kTwin + chunk : chunk % 8;
    return chunk / 8 * kBlockBytes + token % kBlockRows * 128 + (place ^ (token % 8)) * 16;
  }
};

// A lane's share of one token's K or V as it is stored: a chunk and its twin.
template <typename T, int kDim, bool kFloat8>
class CacheEntry {
 public:
  static constexpr int kLanes = kDim / 16;

  CacheEntry() = default;

  // `head` counts the K heads, then the V heads. The whole warp must call it.
  __device__ CacheEntry(const AttentionParams& p, int row, int head) {
    using Head = Head<kDim, kLanes>;
    const int heads = p.cache.kv_heads;
    const Head angles = Head::angles_of(p.keys, row);
    Head values = Head::load(static_cast<const T*>(p.qkv) + int64_t{row} * p.qkv_stride +
                             (p.group * heads + head) * kDim);
    if (__any_sync(kWholeWarp, head < heads)) {
      const Head key = values.transformed(p.keys, angles);
      if (head < heads) values = key;
    }
    const Vector own = in_cache_order(values.vectors[0]), twin = in_cache_order(values.vectors[1]);
    if constexpr (kFloat8) {
      scale_ = cache_scale(values.largest());
      const Quantizer quantize(to_float(scale_));
      const auto word = [&](int i) {
        return quantize(own.at[i], own.at[i + 1], twin.at[i], twin.at[i + 1]);
      };
      words_[0] = {word(0), word(2), word(4), word(6)};
    } else {
      words_[0] = own.packed<T>();
      words_[1] = twin.packed<T>();
    }
  }

  // `cached` is the head's K or V of a page, in global or shared memory.
  __device__ void store(char* cached, int token) const {
    const int chunk = threadIdx.x % kLanes;
    *reinterpret_cast<uint4*>(cached + Layout::offset(token, chunk)) = words_[0];
    if constexpr (kFloat8) {
      if (chunk == 0) reinterpret_cast<Float16*>(cached + Layout::kScales)[token] = scale_;
    } else {
      *reinterpret_cast<uint4*>(cached + Layout::offset(token, chunk + Layout::kTwin)) = words_[1];
    }
  }

  // Zeros the tokens after `token`. The block's first kThreads threads must call it.
  template <int kThreads>
  __device__ static void clear_after(char* cached, int token) {
#pragma unroll 1
    for (int later = token + 1 + threadIdx.x / kLanes; later < kPageTokens;
         later += kThreads / kLanes) {
      CacheEntry{}.store(cached, later);
    }
  }

 private:
  using Layout = CacheLayout<kDim, kFloat8>;

  // From a lane's 8 neighbouring values to a chunk.
  __device__ static Vector in_cache_order(const Vector& values) {
    Vector result;
#pragma unroll
    for (int member = 0; member < 2; ++member) {
      const auto bits = [&](int pair) { return __float_as_uint(values.at[2 * pair + member]); };
      const uint4 got = transpose_quad({bits(0), bits(1), bits(2), bits(3)});
      result.at[member] = __uint_as_float(got.x);
      result.at[2 + member] = __uint_as_float(got.y);
      result.at[4 + member] = __uint_as_float(got.z);
      result.at[6 + member] = __uint_as_float(got.w);
    }
    return result;
  }

  uint4 words_[kFloat8 ? 1 : 2];
  Float16 scale_;
};

// `head` counts the K heads, then the V heads.
template <int kDim, bool kFloat8>
__device__ char* cached_head(const CacheView& cache, PageId page, int head) {
  return cache.base +
         int64_t{2 * page * cache.kv_heads + head} * CacheLayout<kDim, kFloat8>::kBytes;
}

}  // namespace warploom::cuda
