// The absorbed form of latent.h.
//
// Work: a persistent grid takes 64 query rows at a time. One thread copies whole pages through a
//       ring, each with a note that says what to do with it. The first warpgroup keeps the queries
//       in registers, scores a page, and leaves the weights where its rotary keys were. Two more
//       each weigh half of the latents' columns while the next page is scored.
#include "cuda/kernels/attention_work.cuh"
#include "cuda/kernels/latent.cuh"
#include "cuda/kernels/wgmma.cuh"

namespace warploom::cuda {
namespace {

constexpr int kScorers = 128;
constexpr int kWeighers = 256;
constexpr int kOwnCols = kLatentRank / 2;  // Of a weigher.

struct alignas(16) PageNote {
  enum Flag {
    kStartsWork = 1,
    kStartsSegment = 2,
    kEndsSegment = 4,
    kEndsWork = 8,
    kFollowsSegment = 16,  // Its segment is not the work's first.
    kIsLast = 32,          // No page follows in this block.
  };

  int flags;
  int tokens;
  int own_key;  // The first token's position, counted from the page's start.
  int part;     // Where the work's one segment goes, or kWhole.
  int first_row;
  int first_head;
};

constexpr int kWhole = -1;

// What the scorers tell the weighers about a query row. All but `shrink` only at a segment's end.
struct alignas(16) RowNote {
  float shrink;
  float inverse;  // Of the sum of weights.
  Merge merge;
};

// A note outlasts its stage by a turn, so that a stage can be refilled while a segment is ended.
constexpr int kNotes = kLatentStages + 1;

struct Shared {
  char stages[kLatentStages][kLatentPageBytes];
  RowNote rows[kNotes][kLatentQueryTile];
  PageNote pages[kNotes];
  uint64_t barriers[3 * kLatentStages];
};
static_assert(sizeof(Shared) <= kLatentDecodeSharedBytes);

// Each of the three parties counts the pages for itself.
class Ring {
 public:
  __device__ explicit Ring(uint32_t shared) : shared_(shared) {}

  __device__ void advance() { ++count_; }
  __device__ int lap() const { return count_ / kLatentStages % 2; }

  __device__ Barrier full() const { return barrier(0); }
  __device__ Barrier weighed() const { return barrier(1); }
  __device__ Barrier empty() const { return barrier(2); }

  __device__ uint32_t latents() const { return shared_ + stage() * kLatentPageBytes; }
  __device__ uint32_t weights() const { return latents() + kLatentRank / 64 * kLatentBlockBytes; }
  __device__ PageNote& note() const { return shared().pages[count_ % kNotes]; }
  __device__ RowNote& row_note(int row) const { return shared().rows[count_ % kNotes][row]; }

 private:
  __device__ Shared& shared() const { return in_shared<Shared>(shared_); }
  __device__ unsigned stage() const { return count_ % kLatentStages; }
  __device__ Barrier barrier(int kind) const {
    return Barrier::at(shared().barriers + kind * kLatentStages + stage());
  }

  uint32_t shared_;
  unsigned count_ = 0;
};

__device__ WorkList work_list(const LatentDecodeParams& p) {
  return {p.step->decode, ceil_div(p.heads, kLatentQueryTile), INT32_MAX,
          latent_segment_tiles(p.heads)};
}

__device__ void produce(const LatentDecodeParams& p, Ring ring) {
  const int segment_pages = 2 * latent_segment_tiles(p.heads);  // A power of two.
  wait_for_previous_kernel();
  for (int round = 0; work_list(p).has(round); ++round) {
    const Work work = work_list(p)[round];
    const int first = 2 * work.first_tile;
    const int last = min(2 * work.end_tile - 1, work.last_position() / kPageTokens);
    const int final_flags = PageNote::kEndsWork | PageNote::kEndsSegment |
                            (work_list(p).has(round + 1) ? 0 : PageNote::kIsLast);
    const int part =
        work.item.segment == kAllSegments ? kWhole : work.item.first_part + work.item.segment;
#pragma unroll 1
    for (int page = first; page <= last; ++page, ring.advance()) {
      const PageId id = __ldg(p.step->pages + work.item.first_page + page);
      int flags = page == last ? final_flags : 0;
      if (page == first) flags |= PageNote::kStartsWork;
      if ((page & (segment_pages - 1)) == 0) flags |= PageNote::kStartsSegment;
      if ((~page & (segment_pages - 1)) == 0) flags |= PageNote::kEndsSegment;
      if (page - first >= segment_pages) flags |= PageNote::kFollowsSegment;
      ring.empty().wait(ring.lap() ^ 1);
      ring.note() = {flags, work.item.rows,      work.item.first_position - page * kPageTokens,
                     part,  work.item.first_row, work.way * kLatentQueryTile};
      ring.full().arrive_expecting(kLatentPageBytes);
      copy_box(ring.latents(), p.cache, {0, id * kPageTokens, 0}, ring.full(),
               l2_policy(p.heads < kLatentQueryTile), 1);
    }
  }
}

// Each thread of a warpgroup has two of the query rows, called its halves.
__device__ int row_of(int half) {
  return threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4 + 8 * half;
}

// Whose query a row is.
struct Place {
  int token;
  int head;
  bool in_use;

  __device__ Place(const LatentDecodeParams& p, const PageNote& note, int half) {
    const unsigned group = min(p.heads, kLatentQueryTile);
    token = row_of(half) / group;
    head = note.first_head + row_of(half) % group;
    in_use = token < note.tokens && head < p.heads;
  }
};

template <typename T>
class Scorer {
 public:
  __device__ Scorer(const LatentDecodeParams& params, Ring ring) : p_(params), ring_(ring) {}

  __device__ void run() {
    wait_for_previous_kernel();
    ring_.full().wait(ring_.lap());
    while (true) {
      load_queries();
      softmax_[0] = softmax_[1] = {};
      int flags = 0;
      do {
        flags = warp_uniform(ring_.note().flags);
        score();
        weigh();
        if (flags & PageNote::kEndsSegment) end_segment();
        if (flags & PageNote::kEndsWork) clear_tail();
        publish_shared();
        ring_.weighed().arrive();
        if (flags & PageNote::kIsLast) return;
        ring_.advance();
        ring_.full().wait(ring_.lap());
      } while (!(flags & PageNote::kEndsWork));
    }
  }

 private:
  using PageSoftmax = TileSoftmax<kPageTokens>;

  // Rows that are not in use take zeros, which draw less power.
  __device__ void load_queries() {
    const PageNote& note = ring_.note();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Place place(p_, note, half);
      const auto pairs_of = [&](const HeadRows& rows) {
        return reinterpret_cast<const uint32_t*>(
                   head_at<T>(rows, note.first_row + place.token, place.head)) +
               threadIdx.x % 4;
      };
      const uint32_t* latent = pairs_of(p_.latent_queries);
      const uint32_t* rotary = pairs_of(p_.rotary_queries);
#pragma unroll
      for (int j = 0; j < kLatentWidth / 8; ++j) {
        const uint32_t* from = j < kLatentRank / 8 ? latent + 4 * j : rotary + 4 * j - kLatentRank / 2;
        queries_[2 * j + half] = place.in_use ? *from : 0;
      }
    }
  }

  __device__ void score() {
    const uint64_t keys = describe(ring_.latents());
    pin(queries_);
    begin_products();
#pragma unroll
    for (int k = 0; k < kLatentWidth / 16; ++k) {
      multiply<T>(scores_, queries_ + 4 * k,
                  offset_by(keys, k / 4 * kLatentBlockBytes + k % 4 * 32), k > 0);
    }
    commit_products();
    wait_for_products<0>();
    pin(scores_);
    pin(queries_);
    sync_warpgroup();  // No warp reads the rotary keys any more.
  }

  __device__ auto scores_of(int half) {
    return [this, half](int i) -> float& { return scores_[i / 2 * 4 + 2 * half + i % 2]; };
  }

  __device__ void weigh() {
    const PageNote& note = ring_.note();
    if (warp_uniform(note.own_key) < kPageTokens - 1) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const Place place(p_, note, half);
        PageSoftmax::hide_after(scores_of(half), place.in_use ? note.own_key + place.token : -1);
      }
    }
    const auto may_raise = [&](int half) {
      return softmax_[half].may_raise_peak(scores_of(half), p_.slack);
    };
    const bool raises = __any_sync(kWholeWarp, may_raise(0) | may_raise(1));
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      PageSoftmax& softmax = softmax_[half];
      if (raises) {
        softmax.raise_peak(scores_of(half), p_.slack, p_.scale_log2);
      } else {
        softmax.keep_peak();
      }
      if (threadIdx.x % 4 == 0) ring_.row_note(row_of(half)).shrink = softmax.shrink();
      softmax.template weigh<0, PageSoftmax::kScores>(scores_of(half), p_.scale_log2);
    }
    const int lane = threadIdx.x % 32;
    const uint32_t own =
        ring_.weights() + (threadIdx.x / 32 * 16 + lane % 16) * 128 + (lane / 16 ^ lane % 8) * 16;
#pragma unroll
    for (int k = 0; k < kPageTokens / 16; ++k) {
      const auto pair = [&](int i) {
        return pack<T>(scores_[8 * k + 2 * i], scores_[8 * k + 2 * i + 1]);
      };
      store_matrices(own ^ 32 * k, {pair(0), pair(1), pair(2), pair(3)});
    }
  }

  __device__ void end_segment() {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      PageSoftmax& softmax = softmax_[half];
      const Merge merge = softmax.merge(softmax.end_segment(), p_.scale_log2);
      if (threadIdx.x % 4 != 0) continue;
      RowNote& row = ring_.row_note(row_of(half));
      row.merge = merge;
      row.inverse = fast_inverse(softmax.total().sum);
      const PageNote& note = ring_.note();
      if (const Place place(p_, note, half); note.part != kWhole && place.in_use) {
        *reinterpret_cast<float2*>(latent_part(p_, note.part, place.head) + kLatentRank) = {
            softmax.total().peak, softmax.total().sum};
      }
    }
    __syncwarp();
  }

  __device__ void clear_tail() const {
    const PageNote& note = ring_.note();
    const uint32_t own =
        ring_.latents() + threadIdx.x % 64 / 8 * kLatentBlockBytes + threadIdx.x % 8 * 16;
#pragma unroll 1
    for (int key = note.own_key + note.tokens + threadIdx.x / 64; key < kPageTokens; key += 2) {
      in_shared<uint4>(own + 128 * key) = {};
    }
    __syncwarp();
  }

  const LatentDecodeParams& p_;
  Ring ring_;
  uint32_t queries_[kLatentWidth / 4];
  float scores_[kPageTokens / 2];
  PageSoftmax softmax_[2];
};

template <typename T>
class Weigher {
 public:
  __device__ Weigher(const LatentDecodeParams& params, Ring ring) : p_(params), ring_(ring) {}

  __device__ void run() {
    for (int flags = 0; !(flags & PageNote::kIsLast); ring_.advance()) {
      ring_.full().wait(ring_.lap());
      ring_.weighed().wait(ring_.lap());
      flags = warp_uniform(ring_.note().flags);
      const bool adds = !(flags & PageNote::kStartsSegment);
      const float shrinks[2] = {row_note(0).shrink, row_note(1).shrink};
      if (adds && __any_sync(kWholeWarp, shrinks[0] != 1 || shrinks[1] != 1)) scale(shrinks);
      add_page(adds);
      ring_.empty().arrive();
      if (flags & PageNote::kEndsSegment) end_segment(flags);
    }
  }

 private:
  __device__ static int first_col() { return (warp_index() / 4 - 1) * kOwnCols; }
  __device__ const RowNote& row_note(int half) const { return ring_.row_note(row_of(half)); }

  __device__ void scale(const float (&factors)[2]) {
#pragma unroll
    for (int i = 0; i < kOwnCols / 2; ++i) values_[i] *= factors[i / 2 % 2];
  }

  __device__ void add_page(bool adds) {
    const uint64_t weights = describe(ring_.weights());
    const uint64_t latents =
        describe(ring_.latents() + first_col() / 64 * kLatentBlockBytes, kLatentBlockBytes);
    pin(values_);
    begin_products();
#pragma unroll
    for (int k = 0; k < kPageTokens / 16; ++k) {
      multiply_transposed<T>(values_, offset_by(weights, 32 * k), offset_by(latents, k * 16 * 128),
                             adds || k > 0);
    }
    commit_products();
    wait_for_products<0>();
    pin(values_);
  }

  // This thread's column of [kOwnCols / 8, kWeighers].
  __device__ float4* running() const {
    return reinterpret_cast<float4*>(p_.running) + blockIdx.x * (kOwnCols / 8 * kWeighers) +
           (threadIdx.x - kScorers);
  }

  __device__ void end_segment(int flags) {
    // No row after one that is not in use is.
    if (Place(p_, ring_.note(), 0).in_use) {
      if (flags & PageNote::kFollowsSegment) merge_running();
      if (!(flags & PageNote::kEndsWork)) {
        set_aside();
      } else {
#pragma unroll
        for (int half = 0; half < 2; ++half) store(half);
      }
    }
    __syncwarp();
  }

  __device__ void merge_running() {
    const Merge upper = row_note(0).merge, lower = row_note(1).merge;
    const float4* from = running();
#pragma unroll
    for (int j = 0; j < kOwnCols / 8; ++j) {
      const float4 before = __ldcg(from + j * kWeighers);
      values_[4 * j] = upper(before.x, values_[4 * j]);
      values_[4 * j + 1] = upper(before.y, values_[4 * j + 1]);
      values_[4 * j + 2] = lower(before.z, values_[4 * j + 2]);
      values_[4 * j + 3] = lower(before.w, values_[4 * j + 3]);
    }
  }

  __device__ void set_aside() const {
    float4* to = running();
#pragma unroll
    for (int j = 0; j < kOwnCols / 8; ++j) {
      to[j * kWeighers] = {values_[4 * j], values_[4 * j + 1], values_[4 * j + 2],
                           values_[4 * j + 3]};
    }
  }

  __device__ void store(int half) const {
    const PageNote& note = ring_.note();
    const Place place(p_, note, half);
    if (!place.in_use) return;
    const int col = (threadIdx.x / 128 - 1) * kOwnCols + threadIdx.x % 4 * 2;
    const float* own = values_ + 2 * half;
    if (note.part != kWhole) {
      float* to = latent_part(p_, note.part, place.head) + col;
#pragma unroll
      for (int j = 0; j < kOwnCols / 8; ++j) {
        *reinterpret_cast<float2*>(to + 8 * j) = {own[4 * j], own[4 * j + 1]};
      }
      return;
    }
    const float inverse = row_note(half).inverse;
    T* to = head_at<T>(p_.out, note.first_row + place.token, place.head) + col;
#pragma unroll
    for (int j = 0; j < kOwnCols / 8; ++j) {
      *reinterpret_cast<uint32_t*>(to + 8 * j) =
          pack<T>(own[4 * j] * inverse, own[4 * j + 1] * inverse);
    }
  }

  const LatentDecodeParams& p_;
  Ring ring_;
  float values_[kOwnCols / 2];
};

template <typename T>
__device__ void latent_decode(const LatentDecodeParams& p) {
  extern __shared__ __align__(1024) char shared[];
  const Ring ring(warp_uniform(shared_address(shared)));
  let_next_kernel_start();
  if (!work_list(p).has(0)) {
    if (blockIdx.x == 0) wait_for_previous_kernel();
    return;
  }
  if (threadIdx.x == 0) {
    Ring stage = ring;
    for (int i = 0; i < kLatentStages; ++i, stage.advance()) {
      stage.full().init(1);
      stage.weighed().init(kScorers);
      stage.empty().init(kWeighers);
    }
    Barrier::publish();
    prefetch_map(p.cache);
  }
  __syncthreads();

  const int warp = warp_index();
  if (warp < 4) {
    grow_registers<200>();
    Scorer<T>(p, ring).run();
  } else if (warp < 12) {
    grow_registers<144>();
    Weigher<T>(p, ring).run();
  } else {
    shrink_registers<24>();
    if (warp == 12 && elect_one()) produce(p, ring);
  }
}

}  // namespace

#define WL_LATENT_DECODE(T)                                                                 \
  extern "C" __global__ __launch_bounds__(kLatentDecodeThreads, 1) void latent_decode_##T( \
      const __grid_constant__ LatentDecodeParams params) {                                  \
    latent_decode<T>(params);                                                               \
  }
WL_LATENT_DECODE(float16)
WL_LATENT_DECODE(bfloat16)

}  // namespace warploom::cuda
