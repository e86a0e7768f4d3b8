// A warp's 16 query rows on their way through tiles of kKeys, with kCols of the values' columns.
// Each thread has two rows, called its halves, in the layout of the tensor cores' results.
#pragma once

#include "cuda/kernels/softmax.cuh"

namespace warploom::cuda {

template <int kKeys, int kCols>
struct WarpRows {
  using KeysSoftmax = TileSoftmax<kKeys>;
  static constexpr int kVectors = kCols / 32;

  float scores[kKeys / 2];
  uint32_t weights[kKeys / 4];
  float values[kCols / 2];  // Of this segment.
  KeysSoftmax softmax[2];

  __device__ void begin_segment() {
#pragma unroll
    for (float& value : values) value = 0;
  }

  // As GeneralParams::cap_log2. The error of tanh.approx is too large once the cap multiplies it.
  __device__ void cap(float cap_log2) {
#pragma unroll
    for (float& score : scores) score = fmaf(-2, fast_inverse(1 + fast_exp2(score * cap_log2)), 1);
  }

  // Both take a key for each half, counted from the tile's start.

  template <typename Key>
  __device__ void hide_after(Key last) {
#pragma unroll
    for (int half = 0; half < 2; ++half) KeysSoftmax::hide_after(scores_of(half), last(half));
  }

  template <typename Key>
  __device__ void hide_before(Key first) {
#pragma unroll
    for (int half = 0; half < 2; ++half) KeysSoftmax::hide_before(scores_of(half), first(half));
  }

  // Makes weights of the scores, and shrinks the values so far to match them.
  template <typename Operand>
  __device__ void weigh(float slack, float scale_log2) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      softmax[half].raise_peak(scores_of(half), slack, scale_log2);
      softmax[half].template weigh<0, KeysSoftmax::kScores>(scores_of(half), scale_log2);
    }
#pragma unroll
    for (int i = 0; i < kKeys / 4; ++i)
      weights[i] = pack<Operand>(scores[2 * i], scores[2 * i + 1]);
    if (__any_sync(kWholeWarp, softmax[0].shrink() != 1 || softmax[1].shrink() != 1)) {
#pragma unroll
      for (int i = 0; i < kCols / 2; ++i) values[i] *= softmax[i / 2 % 2].shrink();
    }
  }

  // `aside` is this thread's column of [kCols / 8, kThreads]. If this segment `follows` any, it
  // holds their merged values, which this merges into its own.
  template <int kThreads>
  __device__ void end_segment(bool follows, const float4* aside, float scale_log2) {
    const Merge upper = softmax[0].merge(softmax[0].end_segment(), scale_log2);
    const Merge lower = softmax[1].merge(softmax[1].end_segment(), scale_log2);
    if (!follows) return;
#pragma unroll
    for (int j = 0; j < kCols / 8; ++j) {
      const float4 before = aside[j * kThreads];
      values[4 * j] = upper(before.x, values[4 * j]);
      values[4 * j + 1] = upper(before.y, values[4 * j + 1]);
      values[4 * j + 2] = lower(before.z, values[4 * j + 2]);
      values[4 * j + 3] = lower(before.w, values[4 * j + 3]);
    }
  }

  template <int kThreads>
  __device__ void set_aside(float4* aside) const {
#pragma unroll
    for (int j = 0; j < kCols / 8; ++j) {
      aside[j * kThreads] = {values[4 * j], values[4 * j + 1], values[4 * j + 2],
                             values[4 * j + 3]};
    }
  }

  // With values in the order of cache.cuh: a half's eight columns from 32 * vector + lane % 4 * 8.
  __device__ Vector vector_of(int half, int vector) const {
    Vector result;
#pragma unroll
    for (int i = 0; i < 8; ++i) result.at[i] = values[16 * vector + i / 2 * 4 + 2 * half + i % 2];
    return result;
  }

  // With values in their own order: a half's two columns from 8 * group + lane % 4 * 2.
  __device__ float2 pair_of(int half, int group) const {
    return {values[4 * group + 2 * half], values[4 * group + 2 * half + 1]};
  }

 private:
  __device__ auto scores_of(int half) {
    return [this, half](int i) -> float& { return scores[i / 2 * 4 + 2 * half + i % 2]; };
  }
};

}  // namespace warploom::cuda
