#include "cuda/kernels/attention.h"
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

// An item with one KV head, and the tiles that it covers in this layer.
struct Work {
  AttentionItem item;
  int head;
  int first_key;  // That any of its rows sees.
  int first_tile;
  int end_tile;

  __device__ int last_position() const { return item.first_position + item.rows - 1; }
};

// Blocks take the sorted work back and forth, which evens out their loads.
template <typename Visit>
__device__ void for_each_work(const AttendParams& p, Visit visit) {
  const int count = p.step->item_count * p.cache.kv_heads;
  for (int round = 0;; ++round) {
    const int index =
        round * gridDim.x + (round % 2 == 0 ? blockIdx.x : gridDim.x - 1 - blockIdx.x);
    if (index >= count) return;
    Work work{p.step->items[index / p.cache.kv_heads], index % p.cache.kv_heads};
    work.first_key = max(0, work.item.first_position + 1 - p.window);
    work.first_tile = work.first_key / kKeyTile;
    work.end_tile = work.last_position() / kKeyTile + 1;
    if (work.item.segment != kAllSegments) {
      work.first_tile = max(work.first_tile, work.item.segment * kSegmentTiles);
      work.end_tile = min(work.end_tile, (work.item.segment + 1) * kSegmentTiles);
    }
    if (work.first_tile < work.end_tile) visit(work);
  }
}

// A stage is one tile of K or of V: kDim / 64 blocks of [128 keys, 64 values].
template <int kDim>
struct Ring {
  static constexpr int kBlockBytes = 2 * kCacheBlockBytes;
  static constexpr int kStageBytes = kDim / 64 * kBlockBytes;

  Barrier* full;
  Barrier* empty;
  uint32_t base;
  RingCursor cursor;

  __device__ uint32_t address(int stage) const { return base + stage * kStageBytes; }

  __device__ RingCursor next() {
    const RingCursor at = cursor;
    cursor.advance(kAttentionStages);
    return at;
  }

  __device__ int wait_full(RingCursor at) const {
    const int stage = warp_uniform(at.stage);
    full[stage].wait(at.lap);
    return stage;
  }

  __device__ int next_empty() {
    const int stage = cursor.stage;
    empty[stage].wait(cursor.lap ^ 1);
    cursor.advance(kAttentionStages);
    return stage;
  }

  // A warpgroup that works alone arrives for the other too.
  __device__ void release(int stage, bool alone) const {
    if (threadIdx.x % 32 == 0) empty[stage].arrive(alone ? 2 : 1);
  }
};

// Fills the ring with K and V of each tile in turn.
template <int kDim>
__device__ void produce(const AttendParams& p, Ring<kDim> ring) {
  constexpr int kHeadBytes = kDim / 64 * kCacheBlockBytes;
  const int values_offset = p.cache.kv_heads * kHeadBytes;
  bool waited = false;
  for_each_work(p, [&](const Work& work) {
    const PageId* pages = p.step->pages + work.item.first_page;
    const int first_page = work.first_key / kPageTokens;
    const int last_page = work.last_position() / kPageTokens;
    const auto keys_of = [&](int page) {
      return p.cache.base + pages[min(max(page, first_page), last_page)] * p.cache.page_stride +
             work.head * kHeadBytes;
    };
    if (!waited) {
      // The kernel ahead still writes to the cache, but L2 stays coherent.
      const int end_page = min(last_page + 1, 2 * (work.first_tile + kSegmentTiles));
      for (int page = 2 * work.first_tile; page < end_page; ++page) {
        prefetch_bulk(keys_of(page), kHeadBytes);
        prefetch_bulk(keys_of(page) + values_offset, kHeadBytes);
      }
      wait_for_previous_kernel();
      waited = true;
    }
    for (int row = 0; row < work.item.rows; ++row) {
      const int64_t query =
          int64_t{work.item.first_row + row} * p.qkv_stride + work.head * p.group * kDim;
      prefetch_bulk(static_cast<const uint16_t*>(p.qkv) + query, 2 * p.group * kDim);
    }
    const uint64_t policy = l2_policy(work.item.rows == 1);
    for (int tile = work.first_tile; tile < work.end_tile; ++tile) {
      const char* low = keys_of(2 * tile);
      const char* high = keys_of(2 * tile + 1);
#pragma unroll
      for (int operand = 0; operand < 2; ++operand) {
        const int stage = ring.next_empty();
        ring.full[stage].arrive_expecting(Ring<kDim>::kStageBytes);
#pragma unroll
        for (int block = 0; block < kDim / 64; ++block) {
          const uint32_t to = ring.address(stage) + block * Ring<kDim>::kBlockBytes;
          const int from = operand * values_offset + block * kCacheBlockBytes;
          copy_bulk(to, low + from, kCacheBlockBytes, ring.full[stage], policy);
          copy_bulk(to + kCacheBlockBytes, high + from, kCacheBlockBytes, ring.full[stage], policy);
        }
      }
    }
  });
}

// One warpgroup's 64 query rows of one Work. Each thread has two of them, called its halves.
template <typename T, int kDim>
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
#pragma unroll
    for (float& value : values_) value = 0;

    float shrink[2] = {};
    take_turn(warpgroup_);
    int keys = ring_.wait_full(ring_.next());
    start_scores(keys);
    pass_turn(warpgroup_, !alone_);
    wait_for_products<0>();
    pin(scores_);
    ring_.release(keys, alone_);
    weigh(work_.first_tile, shrink);
    round_weights();

    for (int tile = work_.first_tile + 1; tile < work_.end_tile; ++tile) {
      const RingCursor values_at = ring_.next();
      keys = ring_.wait_full(ring_.next());
      take_turn(warpgroup_, !alone_);
      start_scores(keys);
      const int values = ring_.wait_full(values_at);
      start_values(values);
      pass_turn(warpgroup_, !alone_);
      wait_for_products<1>();
      pin(scores_);
      ring_.release(keys, alone_);

      const bool new_segment = tile % kSegmentTiles == 0;
      const Softmax ended[2] = {softmax_[0], softmax_[1]};
      if (new_segment) softmax_[0] = softmax_[1] = {};
      weigh(tile, shrink);
      wait_for_values(values);
      if (new_segment) {
        merge_segment(ended);
        set_aside();
      } else {
#pragma unroll
        for (int i = 0; i < kDim / 2; ++i) values_[i] *= shrink[i / 2 % 2];
      }
      round_weights();
    }

    const int values = ring_.wait_full(ring_.next());
    take_turn(warpgroup_, !alone_);
    start_values(values);
    pass_turn(warpgroup_);
    wait_for_values(values);
    merge_segment(softmax_);
    if (work_.item.segment == kAllSegments) {
      store_output();
    } else {
      store_part();
    }
  }

 private:
  static constexpr int kConsumers = 256;

  __device__ int row(int half) const {
    return (alone_ ? threadIdx.x % 128 : threadIdx.x) / 32 * 16 + threadIdx.x % 32 / 4 + 8 * half;
  }
  __device__ static int pair() { return threadIdx.x % 4 * 2; }
  __device__ int token(int half) const { return row(half) / p_.group; }
  __device__ bool in_use(int half) const { return token(half) < work_.item.rows; }

  // Where this half's head starts in q or in the output.
  __device__ int64_t offset(int half, int stride) const {
    return static_cast<int64_t>(work_.item.first_row + token(half)) * stride +
           (work_.head * p_.group + row(half) % p_.group) * kDim;
  }

  // Normalizes and rotates them. A thread holds both members of each of its rotary pairs.
  __device__ void load_queries() {
    constexpr int kPairs = kDim / 8;
    const HeadTransform& transform = p_.queries;
    const auto floats = [](const float* from, int j) {
      return *reinterpret_cast<const float2*>(from + 8 * j + pair());
    };
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const T* query = static_cast<const T*>(p_.qkv) + offset(half, p_.qkv_stride) + pair();
      const bool used = in_use(half);
#pragma unroll
      for (int j = 0; j < kPairs; ++j) {
        queries_[2 * j + half] = used ? *reinterpret_cast<const uint32_t*>(query + 8 * j) : 0;
      }
      position_[half] = work_.item.first_position + token(half);
    }
    warp_in_use_ = __any_sync(kWholeWarp, in_use(0));
    if (!warp_in_use_) return;

#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float2 query[kPairs];
#pragma unroll
      for (int j = 0; j < kPairs; ++j) query[j] = unpack<T>(queries_[2 * j + half]);
      if (transform.norm_weight != nullptr) {
        float squares = 0;
#pragma unroll
        for (const float2 own : query) squares = fmaf(own.x, own.x, fmaf(own.y, own.y, squares));
        const float inverse = rsqrtf(reduce_lanes<4>(squares, Sum{}) / kDim + transform.epsilon);
#pragma unroll
        for (int j = 0; j < kPairs; ++j) {
          const float2 weight = floats(transform.norm_weight, j);
          query[j] = {query[j].x * (inverse * weight.x), query[j].y * (inverse * weight.y)};
        }
      }
      if (transform.angles != nullptr) {
        const int row = work_.item.first_row + min(token(half), work_.item.rows - 1);
        const float* angles = transform.angles + row * transform.angles_stride;
#pragma unroll
        for (int j = 0; j < kPairs / 2; ++j) {
          const float2 cos = floats(angles, j), sin = floats(angles + kDim / 2, j);
          rotate(query[j].x, query[j + kPairs / 2].x, cos.x, sin.x);
          rotate(query[j].y, query[j + kPairs / 2].y, cos.y, sin.y);
        }
      }
#pragma unroll
      for (int j = 0; j < kPairs; ++j) queries_[2 * j + half] = pack<T>(query[j].x, query[j].y);
    }
  }

  __device__ void start_scores(int stage) {
    const uint64_t keys = describe(ring_.address(stage));
    pin(queries_);
    begin_products();
#pragma unroll
    for (int k = 0; k < kDim / 16; ++k) {
      multiply<T>(scores_, queries_ + 4 * k,
                  offset_by(keys, k / 4 * Ring<kDim>::kBlockBytes + k % 4 * 32), k > 0);
    }
    commit_products();
  }

  __device__ void start_values(int stage) {
    const uint64_t values = describe(ring_.address(stage), Ring<kDim>::kBlockBytes);
    pin(values_);
    pin(weights_);
    begin_products();
#pragma unroll
    for (int k = 0; k < kKeyTile / 16; ++k) {
      multiply_transposed<T>(values_, weights_ + 4 * k, offset_by(values, k * 16 * 128));
    }
    commit_products();
  }

  __device__ void wait_for_values(int stage) {
    wait_for_products<0>();
    pin(values_);
    pin(weights_);
    ring_.release(stage, alone_);
  }

  // Turns the scores into weights. `shrink` is what the values so far must be multiplied by.
  __device__ void weigh(int tile, float (&shrink)[2]) {
    if (!warp_in_use_) return;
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
    float shift[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float* own = peaks + 2 * half;
      const float of_tile = fmaxf(fmaxf(own[0], own[1]), fmaxf(own[4], own[5]));
      const float peak = fmaxf(softmax_[half].peak, reduce_lanes<4>(of_tile, Max{}));
      shrink[half] = fast_exp2((softmax_[half].peak - peak) * p_.scale_log2);
      shift[half] = -peak * p_.scale_log2;
      softmax_[half].peak = peak;
    }
    float sums[4];
#pragma unroll
    for (int i = 0; i < kKeyTile / 2; ++i) {
      scores_[i] = fast_exp2(fmaf(scores_[i], p_.scale_log2, shift[i / 2 % 2]));
      sums[i % 4] = i < 4 ? scores_[i] : sums[i % 4] + scores_[i];
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      softmax_[half].sum =
          fmaf(softmax_[half].sum, shrink[half], sums[2 * half] + sums[2 * half + 1]);
    }
  }

  __device__ void round_weights() {
#pragma unroll
    for (int i = 0; i < kKeyTile / 4; ++i)
      weights_[i] = pack<T>(scores_[2 * i], scores_[2 * i + 1]);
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
#pragma unroll
    for (float& value : values_) value = 0;
    any_set_aside_ = true;
  }

  __device__ void store_output() const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float* values = values_ + 2 * half;
      const float inverse = __fdividef(1, total_[half].sum);
      store_row<kDim / 8>(
          static_cast<T*>(p_.out) + offset(half, p_.out_stride), in_use(half) ? kDim : 0,
          [&](int j) { return pack<T>(values[4 * j] * inverse, values[4 * j + 1] * inverse); });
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
#pragma unroll
      for (int j = 0; j < kDim / 8; ++j) {
        *reinterpret_cast<float2*>(part + 8 * j + pair()) = {values_[4 * j + 2 * half],
                                                             values_[4 * j + 2 * half + 1]};
      }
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
      const float inverse = __fdividef(1, total.sum);
      T* out = static_cast<T*>(p_.out) +
               static_cast<int64_t>(work_.item.first_row) * p_.out_stride +
               (work_.head * p_.group + head) * kDim + col;
      *reinterpret_cast<uint2*>(out) = {pack<T>(sum.x * inverse, sum.y * inverse),
                                        pack<T>(sum.z * inverse, sum.w * inverse)};
    }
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
  uint32_t weights_[kKeyTile / 4];
  float values_[kDim / 2];
  Softmax softmax_[2];  // Of this segment; the sum is over this thread's columns only.
  Softmax total_[2];    // Of the segments that have ended.
  bool any_set_aside_ = false;
};

template <typename T, int kDim>
__device__ void consume(const AttendParams& p, Ring<kDim> ring, float4* merged) {
  const int warpgroup = warp_index() / 4;
  bool is_next = warpgroup == 0;
  pass_turn(warpgroup, !is_next);
  for_each_work(p, [&](const Work& work) {
    wait_for_previous_kernel();
    const bool alone = work.item.rows * p.group <= 64;
    if (!alone || is_next) {
      Rows<T, kDim>(p, work, ring, merged + threadIdx.x, warpgroup, alone).attend();
    } else {
      ring.cursor.skip(2 * (work.end_tile - work.first_tile), kAttentionStages);
    }
    if (alone) is_next = !is_next;
  });
}

template <typename T, int kDim>
__device__ void attend(const AttendParams& p) {
  __shared__ Barrier barriers[2 * kAttentionStages];
  extern __shared__ char shared[];
  const uint32_t base = warp_uniform(round_up(shared_address(shared), 1024U));
  const Ring<kDim> ring{barriers, barriers + kAttentionStages, base};
  char* merged = shared + (ring.address(kAttentionStages) - shared_address(shared));

  let_next_kernel_start();
  if (threadIdx.x < kAttentionStages) {
    ring.full[threadIdx.x].init(1);
    ring.empty[threadIdx.x].init(8);
    Barrier::publish();
  }
  __syncthreads();

  // A block without work leaves at once, to make room for the next kernel's weights.
  if (warp_index() >= 8) {
    shrink_registers<24>();
    if (threadIdx.x == 256) produce(p, ring);
  } else {
    grow_registers<240>();
    consume<T>(p, ring, reinterpret_cast<float4*>(merged));
  }
}

}  // namespace

#define WL_ATTEND(T, dim)                                                                          \
  extern "C" __global__ __launch_bounds__(                                                         \
      kAttentionThreads, 1) void attend_##dim##_##T(const __grid_constant__ AttendParams params) { \
    attend<T, dim>(params);                                                                        \
  }
WL_ATTEND(float16, 64)
WL_ATTEND(float16, 128)
WL_ATTEND(bfloat16, 64)
WL_ATTEND(bfloat16, 128)

}  // namespace warploom::cuda
