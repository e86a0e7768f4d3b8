// The absorbed form of latent.h.
//
// Work: a persistent grid takes 64 query rows at a time. Three threads pass whole pages through a
//       ring, each with a note that says what to do with it. The first warpgroup keeps most of the
//       queries in registers, scores a page, and leaves the weights where its rotary keys were. Two
//       more each weigh one side of the latents' columns: one while the next page is scored, and
//       the other during that page's softmax, so that the tensor cores stay busy. Two blocks that
//       take the same pages each load one side for both.
#include "cuda/kernels/attention_work.cuh"
#include "cuda/kernels/hopper/wgmma.cuh"
#include "cuda/kernels/latent.cuh"

namespace warploom::cuda {
namespace {

constexpr int kScorers = 128;
constexpr int kWeighers = 256;
constexpr int kOwnCols = kLatentRank / 2;  // Of a weigher: a side.
constexpr int kSideBytes = kOwnCols / 64 * kLatentBlockBytes;
// Three pages are under way, but there is room for only five sides. So a page's second side comes
// a turn after the rest of it.
constexpr int kStages = 3;
constexpr int kSides = 2 * kStages - 1;
constexpr int kHeldCols = 384;  // Of the queries, in registers.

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
  int next_work;  // At a work's end.
};

constexpr int kWhole = -1;
constexpr int kNoWork = -1;

// What the scorers tell the weighers about a query row. All but `shrink` only at a segment's end.
struct alignas(16) RowNote {
  float shrink;
  float inverse;  // Of the sum of weights.
  Merge merge;
};

// A note outlasts its stage by a turn, so that a stage can be refilled while a segment is ended.
constexpr int kNotes = kStages + 1;

struct Shared {
  char sides[kSides][kSideBytes];
  char rotary_keys[kStages][kLatentBlockBytes];
  char queries[(kLatentWidth - kHeldCols) / 64][kLatentBlockBytes];
  RowNote rows[kNotes][kLatentQueryTile];
  PageNote pages[kNotes];
  uint64_t barriers[6 * kStages];
  uint64_t noted[kNotes];
};
static_assert(sizeof(Shared) <= kLatentDecodeSharedBytes);

// Each party counts the pages for itself.
class Ring {
 public:
  __device__ explicit Ring(uint32_t shared) : shared_(shared) {}

  __device__ void advance() { ++count_; }
  __device__ Ring previous() const {
    Ring ring = *this;
    --ring.count_;
    return ring;
  }
  __device__ int lap() const { return count_ / kStages % 2; }

  // The note and the rotary keys come with side 0.
  __device__ Barrier full(int side) const { return barrier(side); }
  __device__ Barrier weighed(int side) const { return barrier(2 + side); }
  __device__ Barrier empty(int side) const { return barrier(4 + side); }
  __device__ void wait_for_room() const {
    empty(0).wait(lap() ^ 1);
    empty(1).wait(lap() ^ 1);
  }

  // For the copiers, which read a note only to learn the next work.
  __device__ Barrier noted() const { return Barrier::at(shared().noted + count_ % kNotes); }
  __device__ int next_work() const {
    noted().wait(count_ / kNotes % 2);
    return note().next_work;
  }

  __device__ uint32_t latents(int side) const {
    return shared_ + (2 * count_ + side) % kSides * kSideBytes;
  }
  __device__ uint32_t weights() const {
    return shared_ + offsetof(Shared, rotary_keys) + stage() * kLatentBlockBytes;
  }
  __device__ uint32_t queries() const { return shared_ + offsetof(Shared, queries); }
  __device__ PageNote& note() const { return shared().pages[count_ % kNotes]; }
  __device__ RowNote& row_note(int row) const { return shared().rows[count_ % kNotes][row]; }

 private:
  __device__ Shared& shared() const { return in_shared<Shared>(shared_); }
  __device__ unsigned stage() const { return count_ % kStages; }
  __device__ Barrier barrier(int kind) const {
    return Barrier::at(shared().barriers + kind * kStages + stage());
  }

  uint32_t shared_;
  unsigned count_ = 0;
};

__device__ WorkList work_list(const LatentDecodeParams& p) {
  return {p.step->decode, latent_ways(p.heads), INT32_MAX, latent_segment_tiles(p.heads)};
}

// The index of the block's own work of that round, or kNoWork.
__device__ int dealt_work(const LatentDecodeParams& p, int round) {
  const WorkList list = work_list(p);
  return list.has(round) && list[round].item.rows > 0 ? static_cast<int>(list.index(round))
                                                      : kNoWork;
}

// Only where each item is taken once.
__device__ int pooled_work(const LatentDecodeParams& p) {
  if (p.step->pooled == 0) return kNoWork;
  wait_for_previous_kernel();
  const int taken = atomicAdd(p.taken, 1);
  return taken < p.step->pooled ? p.step->decode.count + taken : kNoWork;
}

// The pages of a work, counted within its sequence.
struct Pages {
  int first;
  int last;

  __device__ explicit Pages(const Work& work)
      : first(2 * work.first_tile),
        last(min(2 * work.end_tile - 1, work.last_position() / kPageTokens)) {}
};

__device__ void write_notes(const LatentDecodeParams& p, Ring ring) {
  const int segment_pages = 2 * latent_segment_tiles(p.heads);  // A power of two.
#pragma unroll 1
  for (int round = 0, next = dealt_work(p, 0); next != kNoWork;) {
    const Work work = work_list(p).at(next);
    const auto [first, last] = Pages(work);
    next = dealt_work(p, ++round);
    const int part = work.item.segment == kAllSegments ? kWhole : work.item.part();
#pragma unroll 1
    for (int page = first; page <= last; ++page, ring.advance()) {
      if (page == last && next == kNoWork) next = pooled_work(p);
      int flags = page == last ? PageNote::kEndsWork | PageNote::kEndsSegment : 0;
      if (page == last && next == kNoWork) flags |= PageNote::kIsLast;
      if (page == first) flags |= PageNote::kStartsWork;
      if ((page & (segment_pages - 1)) == 0) flags |= PageNote::kStartsSegment;
      if ((~page & (segment_pages - 1)) == 0) flags |= PageNote::kEndsSegment;
      if (page - first >= segment_pages) flags |= PageNote::kFollowsSegment;
      ring.wait_for_room();
      ring.note() = {flags, work.item.rows,      work.item.first_position - page * kPageTokens,
                     part,  work.item.first_row, work.way * kLatentQueryTile,
                     next};
      ring.noted().arrive();
      ring.full(0).arrive();
    }
  }
}

template <int kSide>
__device__ void copy_pages(const LatentDecodeParams& p, Ring ring) {
  wait_for_previous_kernel();
#pragma unroll 1
  for (int index = blockIdx.x; index != kNoWork; index = ring.previous().next_work()) {
    const Work work = work_list(p).at(index);
    const auto [first, last] = Pages(work);
#pragma unroll 1
    for (int page = work.item.first_page + first; page <= work.item.first_page + last; ++page) {
      const int token = __ldg(p.step->pages + page) * kPageTokens;
      const Ring own = ring;
      ring.advance();
      if (kSide == 0) {
        own.wait_for_room();
      } else {
        ring.empty(0).wait(ring.lap() ^ 1);
      }
      const uint64_t policy = l2_policy(true);  // Or else pages would push `running` out of L2.
      const Barrier full = own.full(kSide);
      full.arrive_expecting(kSideBytes + (kSide == 0 ? kLatentBlockBytes : 0));
      if (p.sharers > 1 && blockIdx.x % 2 != kSide) continue;
      copy_box(own.latents(kSide), p.latents, {0, token, kSide * kOwnCols / 64}, full, policy,
               p.sharers);
      if (kSide == 0)
        copy_box(own.weights(), p.rotary_keys, {0, token, 0}, full, policy, p.sharers);
    }
  }
  // The other block arrives on this one's barriers, so it must outlive the last arrivals.
#pragma unroll 1
  for (int i = 0; kSide == 0 && p.sharers > 1 && i < kStages; ++i, ring.advance()) {
    ring.wait_for_room();
  }
}

// Each thread of a warpgroup has two of the query rows, called its halves.
__device__ unsigned row_of(int half) {
  return threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4 + 8 * half;
}

// Whose query a row is.
struct Place {
  int token;
  int head;
  bool in_use;

  __device__ Place(const LatentDecodeParams& p, const PageNote& note, int half) {
    token = row_of(half) * p.per_head / kPerHeadUnit;
    head = note.first_head + row_of(half) - token * p.heads;
    in_use = token < note.tokens && head < p.heads;
  }
};

template <typename T>
class Scorer {
 public:
  __device__ Scorer(const LatentDecodeParams& params, Ring ring) : p_(params), ring_(ring) {}

  __device__ void run() {
    wait_for_previous_kernel();
    ring_.full(0).wait(ring_.lap());
    while (true) {
      load_queries();
      softmax_[0] = softmax_[1] = {};
      int flags = 0;
      do {
        flags = warp_uniform(ring_.note().flags);
        score(!(flags & PageNote::kStartsWork));
        weigh();
        if (flags & PageNote::kEndsSegment) end_segment();
        if (flags & PageNote::kEndsWork) clear_tail();
        publish_shared();
        ring_.weighed(0).arrive();
        if (flags & PageNote::kEndsWork) ring_.weighed(1).arrive();
        if (flags & PageNote::kIsLast) return;
        ring_.advance();
        ring_.full(0).wait(ring_.lap());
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
      const int row = note.first_row + place.token;
      const T* latent = head_at<T>(p_.latent_queries, row, place.head);
      const T* rotary = head_at<T>(p_.rotary_queries, row, place.head);
#pragma unroll 1
      for (int col = kHeldCols + threadIdx.x % 4 * 8; col < kLatentWidth; col += 32) {
        const uint32_t to = ring_.queries() + (col - kHeldCols) / 64 * kLatentBlockBytes +
                            row_of(half) * 128 + (col / 8 ^ row_of(half)) % 8 * 16;
        if (place.in_use) {
          start_copy_16(to, col < kLatentRank ? latent + col : rotary + (col - kLatentRank));
        } else {
          in_shared<uint4>(to) = {};
        }
      }
      const auto* pairs = reinterpret_cast<const uint32_t*>(latent) + threadIdx.x % 4;
#pragma unroll
      for (int j = 0; j < kHeldCols / 8; ++j)
        queries_[2 * j + half] = place.in_use ? pairs[4 * j] : 0;
    }
    wait_for_copies();
    publish_shared();
    sync_warpgroup();
  }

  // With the keys' columns [kFirst, kEnd), which lie from `address`.
  template <int kFirst, int kEnd>
  __device__ void start_scores(uint32_t address) {
    const uint64_t queries = describe(ring_.queries());
    const uint64_t keys = describe(address);
    const auto offset = [](int col) { return col / 64 * kLatentBlockBytes + col % 64 * 2; };
#pragma unroll
    for (int col = kFirst; col < kEnd; col += 16) {
      const uint64_t key = offset_by(keys, offset(col - kFirst));
      if (col < kHeldCols) {
        multiply<T>(scores_, queries_ + col / 4, key, col > 0);
      } else {
        multiply<T>(scores_, offset_by(queries, offset(col - kHeldCols)), key, 1);
      }
    }
  }

  // `follows` is whether the page before is of the same work, and so waits with its second side.
  __device__ void score(bool follows) {
    pin(queries_);
    begin_products();
    start_scores<0, kOwnCols>(ring_.latents(0));
    start_scores<kLatentRank, kLatentWidth>(ring_.weights());
    ring_.full(1).wait(ring_.lap());
    begin_products();
    start_scores<kOwnCols, kLatentRank>(ring_.latents(1));
    commit_products();
    if (follows) ring_.previous().weighed(1).arrive();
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
    const uint32_t own = ring_.latents(threadIdx.x / 32 % 2) +
                         threadIdx.x % 32 / 8 * kLatentBlockBytes + threadIdx.x % 8 * 16;
#pragma unroll 1
    for (int key = note.own_key + note.tokens + threadIdx.x / 64; key < kPageTokens; key += 2) {
      in_shared<uint4>(own + 128 * key) = {};
    }
    __syncwarp();
  }

  const LatentDecodeParams& p_;
  Ring ring_;
  uint32_t queries_[kHeldCols / 4];
  float scores_[kPageTokens / 2];
  PageSoftmax softmax_[2];
};

template <typename T>
class Weigher {
 public:
  __device__ Weigher(const LatentDecodeParams& params, Ring ring) : p_(params), ring_(ring) {}

  __device__ void run() {
    for (int flags = 0; !(flags & PageNote::kIsLast); ring_.advance()) {
      ring_.weighed(side()).wait(ring_.lap());
      flags = warp_uniform(ring_.note().flags);
      const bool adds = !(flags & PageNote::kStartsSegment);
      const float shrinks[2] = {row_note(0).shrink, row_note(1).shrink};
      if (adds && __any_sync(kWholeWarp, shrinks[0] != 1 || shrinks[1] != 1)) scale(shrinks);
      add_page(adds);
      // Each thread has read this block's notes. The other block only shares the page.
      const Barrier empty = ring_.empty(side());
      empty.arrive();
      if (p_.sharers > 1) {
        empty.in_block(1 - blockIdx.x % 2).arrive_in_cluster(threadIdx.x % 32 == 0);
      }
      if (flags & PageNote::kEndsSegment) end_segment(flags);
    }
  }

 private:
  __device__ static int side() { return warp_index() / 4 - 1; }
  __device__ const RowNote& row_note(int half) const { return ring_.row_note(row_of(half)); }

  __device__ void scale(const float (&factors)[2]) {
#pragma unroll
    for (int i = 0; i < kOwnCols / 2; ++i) values_[i] *= factors[i / 2 % 2];
  }

  __device__ void add_page(bool adds) {
    const uint64_t weights = describe(ring_.weights());
    const uint64_t latents = describe(ring_.latents(side()), kLatentBlockBytes);
    pin(values_);
    begin_products();
#pragma unroll
    for (int k = 0; k < kPageTokens / 16; ++k) {
      // ptxas takes no instruction with more registers than the launch gives a thread.
#pragma unroll
      for (int col = 0; col < kOwnCols; col += 128) {
        multiply_transposed<T>(
            reinterpret_cast<float (&)[64]>(values_[col / 2]), offset_by(weights, 32 * k),
            offset_by(latents, col / 64 * kLatentBlockBytes + k * 16 * 128), adds || k > 0);
      }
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
  if (dealt_work(p, 0) == kNoWork) {
    if (blockIdx.x == 0) wait_for_previous_kernel();
    return;
  }
  if (threadIdx.x == 0) {
    Ring stage = ring;
    for (int i = 0; i < kStages; ++i, stage.advance()) {
      stage.full(0).init(2);
      stage.full(1).init(1);
      for (int side = 0; side < 2; ++side) {
        stage.weighed(side).init(kScorers);
        stage.empty(side).init(kWeighers / 2 + 4 * (p.sharers - 1));
      }
    }
    for (int i = 0; i < kNotes; ++i, stage.advance()) stage.noted().init(1);
    Barrier::publish();
    prefetch_map(p.latents);
    prefetch_map(p.rotary_keys);
  }
  __syncthreads();
  if (p.sharers > 1) sync_cluster();

  const int warp = warp_index();
  if (warp < 4) {
    grow_registers<160>();
    Scorer<T>(p, ring).run();
  } else if (warp < 12) {
    grow_registers<160>();
    Weigher<T>(p, ring).run();
  } else {
    shrink_registers<32>();
    if (warp == 12 && elect_one()) copy_pages<0>(p, ring);
    if (warp == 13 && elect_one()) copy_pages<1>(p, ring);
    if (warp == 14 && elect_one()) write_notes(p, ring);
  }
}

}  // namespace

#define WL_LATENT_DECODE(T)                                                                \
  extern "C" __global__ __launch_bounds__(kLatentDecodeThreads, 1) void latent_decode_##T( \
      const __grid_constant__ LatentDecodeParams params) {                                 \
    latent_decode<T>(params);                                                              \
  }
WL_LATENT_DECODE(float16)
WL_LATENT_DECODE(bfloat16)

}  // namespace warploom::cuda
