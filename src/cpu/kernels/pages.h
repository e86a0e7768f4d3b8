// What both kinds of attention do with a page of the cache: find it, store to it, and take it into
// a softmax.
#pragma once

#include "cpu/kernels/multiply.h"

namespace warploom::cpu::WARPLOOM_ISA {

static_assert(kPageTokens % kPanelWidth == 0);

template <typename Cached>
Cached* page_of(const LayerPages& pages, const StepSequence& sequence, int page) {
  return reinterpret_cast<Cached*>(pages.cache +
                                   pages.ids[sequence.first_page + page] * pages.page_bytes);
}

// Rounds `count` values, and writes them in runs of kRun that start `stride` apart.
template <int kRun, typename Cached>
void scatter(const float* from, int count, Cached* to, ptrdiff_t stride) {
  for (int i = 0; i < count; i += kLanes) {
    Cached rounded[kLanes];
    store(rounded, load(from + i, count - i));
    for (int lane = 0; lane < min(kLanes, count - i); lane += kRun, to += stride) {
      std::memcpy(to, rounded + lane, kRun * sizeof(Cached));
    }
  }
}

// Of an FP8 page, for each token.
struct PageScales {
  Float16* keys = nullptr;
  Float16* values = nullptr;
};

inline void scale_scores(const Float16* scales, float* scores) {
  for (int i = 0; i < kPageTokens; i += kLanes) {
    store(scores + i, load(scores + i) * load(scales + i));
  }
}

// One query's softmax over the pages so far.
struct RunningSoftmax {
  Vec total;      // Of the weights, by lane.
  float largest;  // Finite even before the first visible key, so that no difference is NaN.

  static RunningSoftmax empty() { return {.total = Vec{}, .largest = -kLargest}; }

  // After one key whose value is 0.
  static RunningSoftmax with_sink(float score) {
    return {.total = Vec{1}, .largest = max(-kLargest, score)};
  }

  // Turns a page's scores into weights, and rescales `sums` to match. `visible` counts from the
  // page's first key and may reach outside the page. `weights` may be `scores`.
  template <bool kScaled, typename Weight>
  void add_page([[maybe_unused]] PageScales scales, const float* scores, Range visible,
                Weight* weights, float* sums, int sums_width) {
    constexpr int kVectors = kPageTokens / kLanes;
    const auto begin = static_cast<uint32_t>(visible.begin);
    const auto length = static_cast<uint32_t>(visible.end - visible.begin);
    const auto is_visible = [&](uint32_t i) { return lane_numbers() + (i - begin) < length; };
    Vec masked[kVectors];
    Vec page_largest = splat(largest);
#pragma GCC unroll 4
    for (uint32_t i = 0; i < kPageTokens; i += kLanes) {
      const Vec score = is_visible(i) ? load(scores + i) : splat(-kInfinity);
      page_largest = max(score, page_largest);
      masked[i / kLanes] = score;
    }
    const float raised = max_lane(page_largest);
    const Vec shrink = exp(splat(largest - raised));
    largest = raised;
    Vec sum = total * shrink;
    for (int i = 0; i < sums_width; i += kLanes) store(sums + i, load(sums + i) * shrink);
#pragma GCC unroll 4
    for (int i = 0; i < kPageTokens; i += kLanes) {
      Vec weight = exp(masked[i / kLanes] - raised);
      sum += weight;
      if constexpr (kScaled) {
        weight = is_visible(i) ? weight * load(scales.values + i) : Vec{};
      }
      store(weights + i, weight);
    }
    total = sum;
  }
};

}  // namespace warploom::cpu::WARPLOOM_ISA
