// The softmax of attention. Prefill and decode share it, and so its order of sums.
#pragma once

#include "cuda/kernels/attention.h"
#include "cuda/kernels/values.cuh"

namespace warploom::cuda {

// The peak of a row that has seen no key. It is finite, so that differences are too.
inline constexpr float kNoScore = -1e30F;

// The softmax of one row so far, with weights of exp(score - peak). Its weighted values are kept
// elsewhere.
struct Softmax {
  float peak = kNoScore;
  float sum = 0;
};

// Adds a segment to the segments before it. Where either side is empty, the other passes exactly.
class Merge {
 public:
  __device__ Merge(Softmax& total, Softmax segment, float scale_log2) {
    const float peak = fmaxf(total.peak, segment.peak);
    of_total_ = fast_exp2((total.peak - peak) * scale_log2);
    of_segment_ = fast_exp2((segment.peak - peak) * scale_log2);
    total = {peak, (*this)(total.sum, segment.sum)};
  }

  __device__ float operator()(float total, float segment) const {
    return fmaf(segment, of_segment_, total * of_total_);
  }

  // That of another lane. The whole warp must call it.
  __device__ Merge of_lane(int lane) const {
    Merge other = *this;
    other.of_total_ = __shfl_sync(kWholeWarp, of_total_, lane);
    other.of_segment_ = __shfl_sync(kWholeWarp, of_segment_, lane);
    return other;
  }

 private:
  float of_total_;
  float of_segment_;
};

// What a row's weighted values are multiplied by in the end. `sink` is its head's, or null.
__device__ inline float normalizer(Softmax total, const float* sink, float scale_log2) {
  if (sink != nullptr) total.sum += fast_exp2(fmaf(-total.peak, scale_log2, *sink * kLog2E));
  return fast_inverse(total.sum);
}

// Four columns of a head's output, from its results over `count` segments, each among those of
// `heads` heads.
template <int kDim>
__device__ float4 merge_parts(const float* part, int heads, int col, int count, float scale_log2,
                              const float* sink) {
  Softmax total;
  float4 sum{};
#pragma unroll 8
  for (int i = 0; i < count; ++i, part += heads * part_floats(kDim)) {
    const float2 softmax = __ldcg(reinterpret_cast<const float2*>(part + kDim));
    const float4 values = __ldcg(reinterpret_cast<const float4*>(part + col));
    const Merge merge(total, {softmax.x, softmax.y}, scale_log2);
    sum = {merge(sum.x, values.x), merge(sum.y, values.y), merge(sum.z, values.z),
           merge(sum.w, values.w)};
  }
  const float inverse = normalizer(total, sink, scale_log2);
  return {sum.x * inverse, sum.y * inverse, sum.z * inverse, sum.w * inverse};
}

// One row, a tile of kKeys at a time, over four neighbouring lanes. Of every 8 keys j, lane t has
// the pair from 2t, and `score(2j)` and `score(2j + 1)` refer to them.
template <int kKeys>
class TileSoftmax {
 public:
  static constexpr int kScores = kKeys / 4;

  // Hides the keys after `last`, or before `first`. Both count from the tile's start.

  template <typename Score>
  __device__ static void hide_after(Score score, int last) {
    last -= threadIdx.x % 4 * 2;
#pragma unroll
    for (int i = 0; i < kScores; ++i) {
      if (i / 2 * 8 + i % 2 > last) score(i) = -INFINITY;
    }
  }

  template <typename Score>
  __device__ static void hide_before(Score score, int first) {
    first -= threadIdx.x % 4 * 2;
#pragma unroll
    for (int i = 0; i < kScores; ++i) {
      if (i / 2 * 8 + i % 2 < first) score(i) = -INFINITY;
    }
  }

  // A tile begins with `raise_peak`, or with `keep_peak` if this is false in all four lanes, which
  // is quicker and gives the same bits. Integers compare three at a time, and in the floats' order
  // while the larger is positive.
  template <typename Score>
  __device__ bool may_raise_peak(Score score, float slack) const {
    int largest[2] = {};
#pragma unroll
    for (int i = 0; i < kScores; i += 2) {
      // With casts instead, ptxas serializes the products that the scores come from.
      asm("{ .reg .b32 a, b; mov.b32 a, %1; mov.b32 b, %2; max.s32 a, a, b; max.s32 %0, %0, a; }"
          : "+r"(largest[i / 2 % 2])
          : "f"(score(i)), "f"(score(i + 1)));
    }
    return max(largest[0], largest[1]) > __float_as_int(segment_.peak + slack);
  }

  __device__ void keep_peak() { shrink_ = 1; }

  template <typename Score>
  __device__ void raise_peak(Score score, float slack, float scale_log2) {
    // Several chains: a warp has no neighbour to hide an instruction's latency.
    float peaks[4];
#pragma unroll
    for (int i = 0; i < kScores; ++i)
      peaks[i % 4] = i < 4 ? score(i) : fmaxf(peaks[i % 4], score(i));
    const float own = fmaxf(fmaxf(peaks[0], peaks[1]), fmaxf(peaks[2], peaks[3]));
    const float of_tile = reduce_lanes<4>(own, Max{});
    const float peak = of_tile > segment_.peak + slack ? of_tile : segment_.peak;
    shrink_ = fast_exp2((segment_.peak - peak) * scale_log2);
    segment_.peak = peak;
  }

  // What the segment's values before this tile must be multiplied by.
  __device__ float shrink() const { return shrink_; }

  // Turns scores into weights. Each must come once, in order.
  template <int kFirst, int kEnd, typename Score>
  __device__ void weigh(Score score, float scale_log2) {
    const float shift = -segment_.peak * scale_log2;
#pragma unroll
    for (int i = kFirst; i < kEnd; ++i) {
      score(i) = fast_exp2(fmaf(score(i), scale_log2, shift));
      sums_[i % 2] = i < 2 ? score(i) : sums_[i % 2] + score(i);
    }
    if constexpr (kEnd == kScores) segment_.sum = fmaf(segment_.sum, shrink_, sums_[0] + sums_[1]);
  }

  // Starts the next segment. `merge` must be given the result.
  __device__ Softmax end_segment() {
    const Softmax ended = segment_;
    segment_ = {};
    return ended;
  }

  __device__ Merge merge(Softmax ended, float scale_log2) {
    return Merge(total_, {ended.peak, reduce_lanes<4>(ended.sum, Sum{})}, scale_log2);
  }

  __device__ Softmax total() const { return total_; }

 private:
  float sums_[2];  // Of this tile's weights.
  float shrink_;
  Softmax segment_;  // Its sum is over this lane's keys only.
  Softmax total_;    // Of the segments that have been merged.
};

using RowSoftmax = TileSoftmax<kKeyTile>;

}  // namespace warploom::cuda
