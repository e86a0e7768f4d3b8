// The softmax of attention. Prefill and decode share it, and so its order of sums.
#pragma once

#include "cuda/kernels/attention.h"
#include "cuda/kernels/values.cuh"

namespace warploom::cuda {

// The peak of a row that has seen no key. It is finite, so that differences are too.
inline constexpr float kNoScore = -1e30F;

// The softmax of one row so far, with weights of exp(score - peak). Its weighted values are kept elsewhere.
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

// One row, a tile at a time, over four neighbouring lanes. Of every 8 keys j, lane t has the pair
// from 2t, and `score(2j)` and `score(2j + 1)` refer to them.
class RowSoftmax {
 public:
  static constexpr int kScores = kKeyTile / 4;

  // `distance` is from the tile's first key to the row's own.
  template <typename Score>
  __device__ static void mask(Score score, int distance, int window) {
#pragma unroll
    for (int i = 0; i < kScores; ++i) {
      // A later key's distance wraps around, past any window.
      const unsigned to_key = distance - threadIdx.x % 4 * 2 - (i / 2 * 8 + i % 2);
      if (to_key >= static_cast<unsigned>(window)) score(i) = -INFINITY;
    }
  }

  template <typename Score>
  __device__ void begin_tile(Score score, float scale_log2) {
    // Several chains: a warp has no neighbour to hide an instruction's latency.
    float peaks[4];
#pragma unroll
    for (int i = 0; i < kScores; ++i) peaks[i % 4] = i < 4 ? score(i) : fmaxf(peaks[i % 4], score(i));
    const float own = fmaxf(fmaxf(peaks[0], peaks[1]), fmaxf(peaks[2], peaks[3]));
    const float of_tile = reduce_lanes<4>(own, Max{});
    const float peak = (of_tile - segment_.peak) * scale_log2 > kSlackLog2 ? of_tile : segment_.peak;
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
  // The peak stays until a weight would pass 2^8, which FP16 still holds. Most tiles then have a
  // shrink of exactly 1.
  static constexpr float kSlackLog2 = 8;

  float sums_[2];  // Of this tile's weights.
  float shrink_;
  Softmax segment_;  // Its sum is over this lane's keys only.
  Softmax total_;    // Of the segments that have been merged.
};

}  // namespace warploom::cuda
