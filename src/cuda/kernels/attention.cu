#include "cuda/kernels/attention_feed.cuh"
#include "cuda/kernels/head.cuh"
#include "cuda/kernels/wgmma.cuh"

namespace warploom::cuda {
namespace {

// The largest score of a row that has seen no key. It is finite, so that differences are too.
constexpr float kNoScore = -1e30F;

// The softmax of one row so far. Its weighted values are kept elsewhere.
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

 private:
  float of_total_;
  float of_segment_;
};

// One warpgroup's 64 query rows of one Work. Each thread has two of them, called its halves.
// Operand is the type of the stages, and so of the queries and weights.
template <typename T, typename Operand, int kDim>
class Rows {
 public:
  // `merged` is this thread's column of [kDim / 8, 256 threads] in shared memory.
  __device__ Rows(const AttendParams& params, const Work& work, Ring<kDim>& ring, float4* merged,
                  int warpgroup, bool alone)
      : p_(params),
        work_(work),
        ring_(ring),
        merged_(merged),
        warpgroup_(warpgroup),
        alone_(alone) {}

  // Alone, it keeps the turn until its last stage is full. The other warpgroup skips those stages,
  // and its next wait could otherwise take an earlier lap for its own.
  __device__ void attend() {
    load_queries();
    take_turn(warpgroup_);
    int keys = ring_.wait_full(ring_.next());
    start_scores(keys);
    pass_turn(warpgroup_, !alone_);
    wait_for_products<0>();
    pin(scores_);
    ring_.release(keys, alone_);
    if (warp_in_use_) {
      begin_weights(work_.first_tile);
      end_weights();
    }

    bool new_segment = true;  // Whether the weights are the first of theirs.
    for (int tile = work_.first_tile + 1; tile < work_.end_tile; ++tile) {
      const RingCursor values_at = ring_.next();
      keys = ring_.wait_full(ring_.next());
      take_turn(warpgroup_, !alone_);
      start_scores(keys);
      const int values = ring_.wait_full(values_at);
      start_values(values, new_segment);
      pass_turn(warpgroup_, !alone_);
      wait_for_products<1>();
      pin(scores_);
      ring_.release(keys, alone_);

      new_segment = tile % kSegmentTiles == 0;
      const Softmax ended[2] = {softmax_[0], softmax_[1]};
      if (new_segment) softmax_[0] = softmax_[1] = {};
      if (warp_in_use_) begin_weights(tile);
      wait_for_values(values);
      if (!warp_in_use_) continue;
      if (new_segment) {
        merge_segment(ended);
        set_aside();
        end_weights();
      } else {
#pragma unroll
        for (int i = 0; i < kDim / 2; ++i) values_[i] *= shrink_[i / 2 % 2];
        end_weights();
      }
    }

    const int values = ring_.wait_full(ring_.next());
    take_turn(warpgroup_, !alone_);
    start_values(values, new_segment);
    pass_turn(warpgroup_);
    wait_for_values(values);
    if (warp_in_use_) merge_segment(softmax_);
    if (work_.item.segment != kAllSegments) {
      store_part();
    } else if (warp_in_use_) {
      store_output();
    }
    __syncwarp();  // The compiler otherwise takes the ring's place to differ between lanes.
  }

 private:
  using Head = cuda::Head<kDim, 4>;
  static constexpr int kConsumers = 256;
  // The scores that become weights while the products still run.
  static constexpr int kEarlyScores = kKeyTile / 4;

  __device__ int row(int half) const {
    return (alone_ ? threadIdx.x % 128 : threadIdx.x) / 32 * 16 + threadIdx.x % 32 / 4 + 8 * half;
  }
  __device__ static int pair() { return threadIdx.x % 4 * 2; }
  __device__ int token(int half) const { return row(half) / p_.group; }
  __device__ bool in_use(int half) const { return token(half) < work_.item.rows; }

  __device__ bool writes_codes() const { return kDim == kFloat8Block && p_.codes.data != nullptr; }

  // Where this half's head starts in q or in the output.
  __device__ int first_col(int half) const {
    return (work_.head * p_.group + row(half) % p_.group) * kDim;
  }

  // Rows that are not in use repeat the last token, so that no branch holds a load back. Whole
  // warps of them take zeros, which draw less power.
  __device__ void load_queries() {
    Head queries[2] = {}, angles[2];
    warp_in_use_ = __any_sync(kWholeWarp, in_use(0));
    if (warp_in_use_) {
      int rows[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        position_[half] = work_.item.first_position + token(half);
        rows[half] = work_.item.first_row + min(token(half), work_.item.rows - 1);
        queries[half] = Head::load(static_cast<const T*>(p_.qkv) +
                                   int64_t{rows[half]} * p_.qkv_stride + first_col(half));
      }
#pragma unroll
      for (int half = 0; half < 2; ++half) angles[half] = Head::angles_of(p_.queries, rows[half]);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        queries[half] = queries[half].transformed(p_.queries, angles[half]);
      }
    }
#pragma unroll
    for (int i = 0; i < kDim / 4; ++i) {
      const float* pair = queries[i % 2].vectors[i / 8].at + i / 2 % 4 * 2;
      queries_[i] = pack<Operand>(pair[0], pair[1]);
    }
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

  __device__ void start_values(int stage, bool new_segment) {
    const uint64_t values = describe(ring_.address(stage), Ring<kDim>::kBlockBytes);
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

  __device__ void wait_for_values(int stage) {
    wait_for_products<0>();
    pin(values_);
    pin(weights_);
    ring_.release(stage, alone_);
  }

  // Scores become weights in two parts, so that the exponentials, which are the slowest, overlap
  // first the products and then the work on their results.
  __device__ void begin_weights(int tile) {
    const int first_key = tile * kKeyTile;
    if (first_key + kKeyTile - 1 > work_.item.first_position ||
        first_key <= work_.last_position() - p_.window) {
#pragma unroll
      for (int i = 0; i < kKeyTile / 2; ++i) {
        // A later key's distance wraps around, past any window.
        const unsigned distance = position_[i / 2 % 2] - first_key - pair() - (i / 4 * 8 + i % 2);
        if (distance >= static_cast<unsigned>(p_.window)) scores_[i] = -INFINITY;
      }
    }
    // Several chains for each half: a warp has no neighbour to hide an instruction's latency.
    float peaks[8];
#pragma unroll
    for (int i = 0; i < kKeyTile / 2; ++i) {
      peaks[i % 8] = i < 8 ? scores_[i] : fmaxf(peaks[i % 8], scores_[i]);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float* own = peaks + 2 * half;
      const float of_tile = fmaxf(fmaxf(own[0], own[1]), fmaxf(own[4], own[5]));
      const float peak = fmaxf(softmax_[half].peak, reduce_lanes<4>(of_tile, Max{}));
      shrink_[half] = fast_exp2((softmax_[half].peak - peak) * p_.scale_log2);
      softmax_[half].peak = peak;
    }
#pragma unroll
    for (int i = 0; i < kEarlyScores; ++i) weigh(i);
  }

  __device__ void weigh(int i) {
    const float shift = -softmax_[i / 2 % 2].peak * p_.scale_log2;
    scores_[i] = fast_exp2(fmaf(scores_[i], p_.scale_log2, shift));
    sums_[i % 4] = i < 4 ? scores_[i] : sums_[i % 4] + scores_[i];
  }

  __device__ void end_weights() {
#pragma unroll
    for (int i = kEarlyScores; i < kKeyTile / 2; ++i) weigh(i);
#pragma unroll
    for (int i = 0; i < kKeyTile / 4; ++i) {
      weights_[i] = pack<Operand>(scores_[2 * i], scores_[2 * i + 1]);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      softmax_[half].sum =
          fmaf(softmax_[half].sum, shrink_[half], sums_[2 * half] + sums_[2 * half + 1]);
    }
  }

  // Merges the segments that were set aside into values_, which holds the one that ended.
  __device__ void merge_segment(const Softmax (&ended)[2]) {
    const auto merge_half = [&](int half) {
      const Softmax whole{ended[half].peak, reduce_lanes<4>(ended[half].sum, Sum{})};
      return Merge(total_[half], whole, p_.scale_log2);
    };
    const Merge upper = merge_half(0), lower = merge_half(1);
    if (!any_set_aside_) return;
#pragma unroll
    for (int j = 0; j < kDim / 8; ++j) {
      const float4 before = merged_[j * kConsumers];
      values_[4 * j] = upper(before.x, values_[4 * j]);
      values_[4 * j + 1] = upper(before.y, values_[4 * j + 1]);
      values_[4 * j + 2] = lower(before.z, values_[4 * j + 2]);
      values_[4 * j + 3] = lower(before.w, values_[4 * j + 3]);
    }
  }

  __device__ void set_aside() {
#pragma unroll
    for (int j = 0; j < kDim / 8; ++j) {
      merged_[j * kConsumers] = {values_[4 * j], values_[4 * j + 1], values_[4 * j + 2],
                                 values_[4 * j + 3]};
    }
    any_set_aside_ = true;
  }

  __device__ Head values_of(int half, float factor) const {
    Head head;
#pragma unroll
    for (int i = 0; i < kDim / 4; ++i) {
      head.vectors[i / 8].at[i % 8] = values_[i / 2 * 4 + 2 * half + i % 2] * factor;
    }
    return head;
  }

  __device__ void store_output() const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Head head = values_of(half, fast_inverse(total_[half].sum));
      const int row = work_.item.first_row + token(half);
      if (writes_codes()) {
        const Quantizer quantize(float8_scale(head.largest()));
        if (!in_use(half)) continue;
#pragma unroll
        for (int i = 0; i < Head::kVectors; ++i) {
          *reinterpret_cast<uint2*>(codes_at(p_.codes, row, first_col(half) + Head::col(i))) =
              quantize(head.vectors[i]);
        }
        if (pair() == 0) scale_at(p_.codes, row, first_col(half)) = quantize.scale();
      } else if (in_use(half)) {
        head.store(static_cast<T*>(p_.out) + int64_t{row} * p_.out_stride + first_col(half));
      }
    }
  }

  __device__ float* part_of(int segment, int head_in_group) const {
    const int head = (work_.item.first_part + segment) * p_.cache.kv_heads + work_.head;
    return p_.parts + (head * p_.group + head_in_group) * part_floats(kDim);
  }

  // The item is one token, so one warpgroup has all its rows. The block that finishes the
  // token's last outstanding segment merges them all.
  __device__ void store_part() const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (!in_use(half)) continue;
      float* part = part_of(work_.item.segment, row(half));
      values_of(half, 1).store(part);
      if (pair() == 0) {
        *reinterpret_cast<float2*>(part + kDim) = {total_[half].peak, total_[half].sum};
      }
    }

    __shared__ bool last[2];
    const int first = work_.first_key / kSegmentTokens;
    const int end = work_.item.first_position / kSegmentTokens + 1;
    sync_warpgroup(3 + warpgroup_);
    if (threadIdx.x % 128 == 0) {
      auto* arrivals = reinterpret_cast<unsigned*>(p_.arrivals) +
                       work_.item.first_part * p_.cache.kv_heads + work_.head;
      __threadfence();
      // The last wraps it to 0.
      last[warpgroup_] = atomicInc(arrivals, end - first - 1) == end - first - 1;
      __threadfence();
    }
    sync_warpgroup(3 + warpgroup_);
    if (last[warpgroup_]) merge_parts(first, end);
  }

  __device__ void merge_parts(int first, int end) const {
    for (int index = threadIdx.x % 128; index < p_.group * kDim / 4; index += 128) {
      const int head = index / (kDim / 4);
      const int col = index % (kDim / 4) * 4;
      Softmax total;
      float4 sum{};
#pragma unroll 8
      for (int segment = first; segment < end; ++segment) {
        const float* part = part_of(segment, head);
        const float2 softmax = __ldcg(reinterpret_cast<const float2*>(part + kDim));
        const float4 values = __ldcg(reinterpret_cast<const float4*>(part + col));
        const Merge merge(total, {softmax.x, softmax.y}, p_.scale_log2);
        sum = {merge(sum.x, values.x), merge(sum.y, values.y), merge(sum.z, values.z),
               merge(sum.w, values.w)};
      }
      const float inverse = fast_inverse(total.sum);
      store_merged((work_.head * p_.group + head) * kDim + col,
                   {sum.x * inverse, sum.y * inverse, sum.z * inverse, sum.w * inverse});
    }
  }

  // For codes, a warp holds one head.
  __device__ void store_merged(int col, float4 out) const {
    const int row = work_.item.first_row;
    if (!writes_codes()) {
      *reinterpret_cast<uint2*>(static_cast<T*>(p_.out) + int64_t{row} * p_.out_stride + col) = {
          pack<T>(out.x, out.y), pack<T>(out.z, out.w)};
      return;
    }
    const Quantizer quantize(
        float8_scale(reduce_lanes<32>(Vector{out.x, out.y, out.z, out.w}.largest(), Max{})));
    *reinterpret_cast<uint32_t*>(codes_at(p_.codes, row, col)) =
        quantize(out.x, out.y, out.z, out.w);
    if (col % kDim == 0) scale_at(p_.codes, row, col) = quantize.scale();
  }

  const AttendParams& p_;
  const Work& work_;
  Ring<kDim>& ring_;
  float4* merged_;
  int warpgroup_;
  bool alone_;
  bool warp_in_use_;
  int position_[2];

  uint32_t queries_[kDim / 4];
  float scores_[kKeyTile / 2];
  uint32_t weights_[kKeyTile / 4] = {};
  float values_[kDim / 2];
  float sums_[4];       // Of this tile's weights.
  float shrink_[2];     // What the values before this tile must be multiplied by.
  Softmax softmax_[2];  // Of this segment; the sum is over this thread's columns only.
  Softmax total_[2];    // Of the segments that have ended.
  bool any_set_aside_ = false;
};

template <typename T, typename Operand, int kDim>
__device__ void consume(const AttendParams& p, Ring<kDim> ring, float4* merged) {
  const int warpgroup = warp_index() / 4;
  bool is_next = warpgroup == 0;
  pass_turn(warpgroup, !is_next);
  for_each_work(p, [&](const Work& work) {
    wait_for_previous_kernel();
    const bool alone = work.item.rows * p.group <= 64;
    if (!alone || is_next) {
      Rows<T, Operand, kDim>(p, work, ring, merged + threadIdx.x, warpgroup, alone).attend();
    } else {
      ring.cursor.skip(2 * (work.end_tile - work.first_tile), kAttentionStages);
    }
    if (alone) is_next = !is_next;
  });
}

template <typename T, int kDim, bool kFloat8>
__device__ void attend(const AttendParams& p) {
  __shared__ RingState state;
  extern __shared__ __align__(1024) char shared[];
  const Ring<kDim> ring{static_cast<uint32_t>(warp_uniform(shared_address(shared))),
                        Barrier::first_of(state.barriers)};

  let_next_kernel_start();
  if (threadIdx.x < kAttentionStages) {
    ring.full(threadIdx.x).init(kFloat8 ? kUnfoldWarps : 1);
    ring.empty(threadIdx.x).init(8);
    ring.landed(threadIdx.x).init(1);
    state.filled = -1;
    Barrier::publish();
  }
  __syncthreads();

  // A block without work leaves at once, to make room for the next kernel's weights.
  const int warp = warp_index();
  if (warp >= 8) {
    shrink_registers<24>();
    if (warp == 8) {
      if (elect_one()) produce<kDim, kFloat8>(p, ring);
    } else if constexpr (kFloat8) {
      unfold(ring, threadIdx.x - 9 * 32);
    }
  } else {
    grow_registers<240>();
    consume<T, std::conditional_t<kFloat8, float16, T>>(
        p, ring, &in_shared<float4>(ring.address(kAttentionStages)));
  }
}

}  // namespace

#define WL_ATTEND(name, T, dim, float8)                                                   \
  extern "C" __global__ __launch_bounds__(kAttentionThreads, 1) void attend_##name##_##T( \
      const __grid_constant__ AttendParams params) {                                      \
    attend<T, dim, float8>(params);                                                       \
  }
WARPLOOM_ATTENTION_FORMS(WL_ATTEND)

}  // namespace warploom::cuda
