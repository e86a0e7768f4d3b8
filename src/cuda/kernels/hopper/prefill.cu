// The attention of attention.h for sequences with several rows.
//
// Work: a persistent grid takes (item, KV head) pairs. A pair's 128 query rows are its tokens times
//       the heads of the group. One thread copies tiles of 128 keys through a ring. Two warpgroups
//       take turns at the tensor cores, so one's softmax overlaps the other's products. Three more
//       warps unfold an FP8 tile where it lands.
#include "cuda/kernels/hopper/prefill_feed.cuh"
#include "cuda/kernels/hopper/wgmma.cuh"
#include "cuda/kernels/softmax.cuh"

namespace warploom::cuda {
namespace {

constexpr int kConsumers = 256;

// Each thread has two of the query rows, called its halves.
__device__ int row_of(int half) { return threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4 + 8 * half; }
__device__ int token_of(const AttentionParams& p, int half) { return row_of(half) / p.group; }
__device__ int head_of(const AttentionParams& p, const Work& work, int half) {
  return work.way * p.group + row_of(half) % p.group;
}

// Rows that are not in use repeat the last token, so that no branch holds a load back.
template <typename T, int kDim>
__device__ void load_queries(const AttentionParams& p, const Work& work,
                             Query<T, kDim> (&queries)[2]) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    queries[half] = {p, work.item.first_row + min(token_of(p, half), work.item.rows - 1),
                     head_of(p, work, half)};
  }
}

// One warpgroup's 64 query rows of one Work. Operand is the type of the stages, and so of the
// queries and weights.
template <typename T, typename Operand, int kDim>
class Rows {
 public:
  // Whole warps of rows that are not in use take zeros, which draw less power.
  __device__ Rows(const AttentionParams& params, const Work& work, Ring<kDim>& ring, int warpgroup,
                  const Query<T, kDim> (&queries)[2])
      : p_(params),
        work_(work),
        ring_(ring),
        warpgroup_(warpgroup),
        warp_in_use_(__any_sync(kWholeWarp, in_use(0))) {
    if (!warp_in_use_) return;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      queries[half].template operand<Operand>(
          p_, [&](int i) -> uint32_t& { return queries_[2 * i + half]; });
    }
  }

  // Returns while the last products still run. `wait_for_values` and `finish` follow.
  __device__ void attend() {
    int keys = ring_.wait_full(ring_.next());
    take_turn(warpgroup_);
    start_scores(keys);
    pass_turn(warpgroup_);
    wait_for_products<0>();
    pin(scores_);
    ring_.release(keys);
    if (warp_in_use_) {
      begin_weights(work_.first_tile, true);
      end_weights();
    }

    bool new_segment = true;  // Whether the weights are the first of theirs.
    for (int tile = work_.first_tile + 1; tile < work_.end_tile; ++tile) {
      const RingCursor values_at = ring_.next();
      keys = ring_.wait_full(ring_.next());
      take_turn(warpgroup_);
      start_scores(keys);
      start_values(values_at, new_segment);
      pass_turn(warpgroup_);
      wait_for_products<1>();
      pin(scores_);
      ring_.release(keys);

      new_segment = tile % kSegmentTiles == 0;
      Softmax ended[2];
      if (new_segment) end_segment(ended);
      if (warp_in_use_) begin_weights(tile, new_segment);
      wait_for_values();
      if (!warp_in_use_) continue;
      // In every arm, so that the exponentials interleave with the arm's own work.
      if (new_segment) {
        merge_segment(ended);
        set_aside();
        end_weights();
      } else if (!rescales_) {
        end_weights();
      } else {
#pragma unroll
        for (int i = 0; i < kDim / 2; ++i) values_[i] *= softmax_[i / 2 % 2].shrink();
        end_weights();
      }
    }

    take_turn(warpgroup_);
    start_values(ring_.next(), new_segment);
    pass_turn(warpgroup_);
  }

  __device__ void wait_for_values() {
    wait_for_products<0>();
    pin(values_);
    pin(weights_);
    ring_.release(values_stage_);
  }

  __device__ void finish() {
    if (warp_in_use_) {
      Softmax ended[2];
      end_segment(ended);
      merge_segment(ended);
      store_output();
    }
    __syncwarp();  // The compiler otherwise takes the ring's place to differ between lanes.
  }

 private:
  using Head = cuda::Head<kDim, 4>;
  // A half's scores that become weights while the products still run.
  static constexpr int kEarlyScores = RowSoftmax::kScores / 2;

  __device__ bool in_use(int half) const { return token_of(p_, half) < work_.item.rows; }

  __device__ auto scores_of(int half) {
    return [this, half](int i) -> float& { return scores_[i / 2 * 4 + 2 * half + i % 2]; };
  }

  // In this thread's column of [kDim / 8, kConsumers], which follows the stages.
  __device__ float4& merged(int j) const {
    return (&in_shared<float4>(ring_.address(kPrefillStages)))[j * kConsumers + threadIdx.x];
  }

  __device__ void start_scores(int stage) {
    const uint64_t keys = describe(ring_.address(stage));
    pin(queries_);
    begin_products();
#pragma unroll
    for (int k = 0; k < kDim / 16; ++k) {
      multiply<Operand>(scores_, queries_ + 4 * k,
                        offset_by(keys, k / 4 * Ring<kDim>::kBlockBytes + k % 4 * 32), k > 0);
    }
    commit_products();
  }

  __device__ void start_values(RingCursor at, bool new_segment) {
    values_stage_ = ring_.wait_full(at);
    const uint64_t values = describe(ring_.address(values_stage_), Ring<kDim>::kBlockBytes);
    pin(values_);
    pin(weights_);
    begin_products();
#pragma unroll
    for (int k = 0; k < kKeyTile / 16; ++k) {
      multiply_transposed<Operand>(values_, weights_ + 4 * k, offset_by(values, k * 16 * 128),
                                   k > 0 || !new_segment);
    }
    commit_products();
  }

  // Scores become weights in two parts, so that the exponentials, which are the slowest, overlap
  // first the products and then the work on their results.
  __device__ void begin_weights(int tile, bool new_segment) {
    const auto own_key = [&](int half) {
      return work_.item.first_position + token_of(p_, half) - tile * kKeyTile;
    };
    if (work_.ends_in(tile)) {
#pragma unroll
      for (int half = 0; half < 2; ++half) RowSoftmax::hide_after(scores_of(half), own_key(half));
    }
    if (work_.begins_in(tile, p_.window)) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        RowSoftmax::hide_before(scores_of(half), own_key(half) - p_.window + 1);
      }
    }
    const auto may_raise = [&](int half) {
      return softmax_[half].may_raise_peak(scores_of(half), p_.slack);
    };
    rescales_ = new_segment || __any_sync(kWholeWarp, may_raise(0) | may_raise(1));
    if (rescales_) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        softmax_[half].raise_peak(scores_of(half), p_.slack, p_.scale_log2);
      }
    } else {
#pragma unroll
      for (RowSoftmax& softmax : softmax_) softmax.keep_peak();
    }
    weigh<0, kEarlyScores>();
  }

  template <int kFirst, int kEnd>
  __device__ void weigh() {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      softmax_[half].template weigh<kFirst, kEnd>(scores_of(half), p_.scale_log2);
    }
  }

  __device__ void end_weights() {
    weigh<kEarlyScores, RowSoftmax::kScores>();
#pragma unroll
    for (int i = 0; i < kKeyTile / 4; ++i) {
      weights_[i] = pack<Operand>(scores_[2 * i], scores_[2 * i + 1]);
    }
  }

  __device__ void end_segment(Softmax (&ended)[2]) {
#pragma unroll
    for (int half = 0; half < 2; ++half) ended[half] = softmax_[half].end_segment();
  }

  // Merges the segments that were set aside into values_, which holds the one that ended.
  __device__ void merge_segment(const Softmax (&ended)[2]) {
    const Merge upper = softmax_[0].merge(ended[0], p_.scale_log2);
    const Merge lower = softmax_[1].merge(ended[1], p_.scale_log2);
    if (!any_set_aside_) return;
#pragma unroll
    for (int j = 0; j < kDim / 8; ++j) {
      const float4 before = merged(j);
      values_[4 * j] = upper(before.x, values_[4 * j]);
      values_[4 * j + 1] = upper(before.y, values_[4 * j + 1]);
      values_[4 * j + 2] = lower(before.z, values_[4 * j + 2]);
      values_[4 * j + 3] = lower(before.w, values_[4 * j + 3]);
    }
  }

  __device__ void set_aside() {
#pragma unroll
    for (int j = 0; j < kDim / 8; ++j) {
      merged(j) = {values_[4 * j], values_[4 * j + 1], values_[4 * j + 2], values_[4 * j + 3]};
    }
    any_set_aside_ = true;
  }

  __device__ void store_output() const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float inverse =
          normalizer(softmax_[half].total(), p_.sink_of(head_of(p_, work_, half)), p_.scale_log2);
      Head head;
#pragma unroll
      for (int i = 0; i < kDim / 4; ++i) {
        head.vectors[i / 8].at[i % 8] = values_[i / 2 * 4 + 2 * half + i % 2] * inverse;
      }
      const int row = work_.item.first_row + token_of(p_, half);
      const int col = head_of(p_, work_, half) * kDim;
      if (kDim == kFloat8Block && p_.codes.data != nullptr) {
        const Quantizer quantize(float8_scale(head.largest()));
        if (!in_use(half)) continue;
#pragma unroll
        for (int i = 0; i < Head::kVectors; ++i) {
          *reinterpret_cast<uint2*>(codes_at(p_.codes, row, col + Head::col(i))) =
              quantize(head.vectors[i]);
        }
        if (threadIdx.x % 4 == 0) scale_at(p_.codes, row, col) = quantize.scale();
      } else if (in_use(half)) {
        head.store(static_cast<T*>(p_.out) + int64_t{row} * p_.out_stride + col);
      }
    }
  }

  const AttentionParams& p_;
  const Work& work_;
  Ring<kDim>& ring_;
  int warpgroup_;
  bool warp_in_use_;
  bool rescales_;  // For this tile.
  int values_stage_;

  uint32_t queries_[kDim / 4] = {};
  float scores_[kKeyTile / 2];
  uint32_t weights_[kKeyTile / 4] = {};
  float values_[kDim / 2];
  RowSoftmax softmax_[2];
  bool any_set_aside_ = false;
};

// The next queries arrive while a work's output is stored.
template <typename T, typename Operand, int kDim>
__device__ void consume(const AttentionParams& p, Ring<kDim> ring) {
  const int warpgroup = warp_index() / 4;
  Work next = ring.work(0);
  if (next.item.rows == 0) return;
  if (warpgroup == 1) pass_turn(warpgroup);
  wait_for_previous_kernel();
  Query<T, kDim> queries[2];
  load_queries(p, next, queries);
  for (int round = 1;; ++round) {
    const Work work = next;
    Rows<T, Operand, kDim> rows(p, work, ring, warpgroup, queries);
    rows.attend();
    const bool is_last = ring.work(round).item.rows == 0;
    next = ring.work(is_last ? round - 1 : round);
    rows.wait_for_values();
    load_queries(p, next, queries);
    rows.finish();
    if (is_last) return;
  }
}

template <typename T, int kDim, bool kFloat8>
__device__ void prefill(const AttentionParams& p) {
  __shared__ RingState state;
  extern __shared__ __align__(1024) char shared[];
  const Ring<kDim> ring{static_cast<uint32_t>(warp_uniform(shared_address(shared))),
                        Barrier::first_of(state.barriers)};

  let_next_kernel_start();
  if (threadIdx.x < kPrefillStages) {
    ring.full(threadIdx.x).init(kFloat8 ? kUnfoldWarps : 1);
    ring.empty(threadIdx.x).init(kConsumers / 32 + (kFloat8 ? 32 * kUnfoldWarps : 0));
    ring.landed(threadIdx.x).init(1);
    state.ends[threadIdx.x] = false;
    Barrier::publish();
  }
  if (threadIdx.x == 32) state.works[0] = prefill_work(p, 0);
  __syncthreads();

  // A block without work leaves at once, to make room for the next kernel's weights.
  const int warp = warp_index();
  if (warp >= 8) {
    shrink_registers<kDim == 128 ? 24 : 40>();
    if (warp == 8) {
      if (elect_one()) produce<kDim, kFloat8>(p, ring);
    } else if constexpr (kFloat8) {
      unfold(ring, threadIdx.x - 9 * 32);
    }
  } else {
    grow_registers<kDim == 128 ? 240 : 232>();
    consume<T, std::conditional_t<kFloat8, float16, T>>(p, ring);
  }
}

}  // namespace

#define WL_PREFILL(name, T, dim, float8)                                                 \
  extern "C" __global__ __launch_bounds__(kPrefillThreads, 1) void prefill_##name##_##T( \
      const __grid_constant__ AttentionParams params) {                                  \
    prefill<T, dim, float8>(params);                                                     \
  }
WARPLOOM_ATTENTION_FORMS(WL_PREFILL)

}  // namespace warploom::cuda
