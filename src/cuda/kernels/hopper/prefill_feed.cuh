// How prefill's tiles of K and V get from the cache into shared memory.
#pragma once

#include "cuda/kernels/attention_work.cuh"
#include "cuda/kernels/cache.cuh"
#include "cuda/kernels/hopper/ptx.cuh"

namespace warploom::cuda {

inline constexpr int kUnfoldWarps = 3;

// A way is a KV head. Past the block's last work, the item has no rows.
__device__ inline Work prefill_work(const AttentionParams& p, int round) {
  const WorkList list(p.step->prefill, p.cache.kv_heads, p.window);
  return list.has(round) ? list[round] : Work{};
}

// Shared memory beside the stages.
struct RingState {
  alignas(16) Float16 scales[kPrefillStages][kKeyTile];
  uint64_t barriers[3 * kPrefillStages];
  // By round, each from before the first stage of the round before. They spare the consumers a
  // chain of loads.
  Work works[8];
  bool ends[kPrefillStages];  // Set on the stage after the last that was filled.
};

// A stage is one tile of K or of V: kDim / 64 blocks of [128 keys, 64 values].
template <int kDim>
struct Ring {
  static constexpr int kPageBytes = CacheLayout<kDim, false>::kBlockBytes;  // In each block.
  static constexpr int kBlockBytes = 2 * kPageBytes;
  static constexpr int kStageBytes = kDim / 64 * kBlockBytes;

  uint32_t base;
  Barrier barriers;  // Those of the RingState.
  RingCursor cursor;

  __device__ uint32_t address(int stage) const { return base + stage * kStageBytes; }
  __device__ RingState& state() const {
    return in_shared<RingState>(barriers.address() - offsetof(RingState, barriers));
  }
  __device__ Work& work(unsigned round) const { return state().works[round % 8]; }
  __device__ Barrier full(int stage) const { return barriers[stage]; }
  __device__ Barrier empty(int stage) const { return barriers[kPrefillStages + stage]; }
  // Its FP8 codes have arrived, and have yet to be unfolded.
  __device__ Barrier landed(int stage) const { return barriers[2 * kPrefillStages + stage]; }

  __device__ RingCursor next() {
    const RingCursor at = cursor;
    cursor.advance(kPrefillStages);
    return at;
  }

  __device__ int wait_full(RingCursor at) const {
    const int stage = warp_uniform(at.stage);
    full(stage).wait(at.lap);
    return stage;
  }

  __device__ int next_empty() {
    const RingCursor at = next();
    empty(at.stage).wait(at.lap ^ 1);
    return at.stage;
  }

  __device__ void release(int stage) const {
    if (threadIdx.x % 32 == 0) empty(stage).arrive();
  }
};

// Loads a stage from the two pages of its tile.
template <int kDim, bool kFloat8>
__device__ void fill(Ring<kDim>& ring, const char* const (&pages)[2], int offset) {
  using Layout = CacheLayout<kDim, kFloat8>;
  const int stage = ring.next_empty();
  const Barrier barrier = kFloat8 ? ring.landed(stage) : ring.full(stage);
  const uint64_t policy = l2_policy(false);
  barrier.arrive_expecting(2 * Layout::kBytes);
#pragma unroll
  for (int page = 0; page < 2; ++page) {
    const char* from = pages[page] + offset;
#pragma unroll
    for (int block = 0; block < Layout::kBlocks; ++block) {
      copy_bulk(ring.address(stage) + page * ring.kPageBytes + block * ring.kBlockBytes,
                from + block * Layout::kBlockBytes, Layout::kBlockBytes, barrier, policy);
    }
    if constexpr (kFloat8) {
      copy_bulk(shared_address(ring.state().scales[stage] + page * kPageTokens),
                from + Layout::kScales, Layout::kScaleBytes, barrier, policy);
    }
  }
}

template <int kDim>
__device__ void prefetch_queries(const AttentionParams& p, const Work& work) {
#pragma unroll 1
  for (int row = work.item.first_row; row < work.item.first_row + work.item.rows; ++row) {
    prefetch_bulk(static_cast<const uint16_t*>(p.qkv) + int64_t{row} * p.qkv_stride +
                      work.way * p.group * kDim,
                  2 * p.group * kDim);
  }
  if (p.queries.angles == nullptr) return;
  prefetch_bulk(p.queries.angles + work.item.first_row * p.queries.angles_stride,
                4 * work.item.rows * p.queries.angles_stride);
}

// One thread fills the ring with K and V of each tile in turn. A tile that lacks one of its pages
// loads the other twice.
template <int kDim, bool kFloat8>
__device__ void produce(const AttentionParams& p, Ring<kDim> ring) {
  const int values_offset = p.cache.kv_heads * CacheLayout<kDim, kFloat8>::kBytes;
  if (ring.work(0).item.rows > 0 || blockIdx.x == 0) wait_for_previous_kernel();
  for (int round = 0; ring.work(round).item.rows > 0; ++round) {
    ring.work(round + 1) = prefill_work(p, round + 1);
    const Work work = ring.work(round);
    const PageId* pages = p.step->pages + work.item.first_page;
    const int first_page = work.first_key / kPageTokens;
    const int last_page = work.last_position() / kPageTokens;
    const auto keys_of = [&](int page) {
      return cached_head<kDim, kFloat8>(
          p.cache, __ldg(pages + min(max(page, first_page), last_page)), work.way);
    };
    prefetch_queries<kDim>(p, work);
#pragma unroll 1
    for (int tile = work.first_tile; tile < work.end_tile; ++tile) {
      const char* const keys[2] = {keys_of(2 * tile), keys_of(2 * tile + 1)};
      fill<kDim, kFloat8>(ring, keys, 0);
      fill<kDim, kFloat8>(ring, keys, values_offset);
    }
  }
  if constexpr (kFloat8) {
    const int stage = ring.next_empty();
    ring.state().ends[stage] = true;
    ring.landed(stage).arrive();
  }
}

// Turns the codes from `image` on into 16-bit values. A warp writes over no codes but those that it
// has read. The two pages' codes are adjacent if each fills its half of a block.
template <int kDim>
__device__ void unfold_codes(uint32_t image, const Float16* scales, unsigned thread) {
  constexpr int kThreads = 32 * kUnfoldWarps;
  constexpr int kUnits = (kDim == 128 ? kKeyTile : kPageTokens) * kDim / 16;
  struct Unit {
    uint4 codes;
    uint16_t scale;
  };
  const auto exists = [&](int first) {
    return first + kThreads <= kUnits || first + thread < kUnits;
  };
  // Whether the unit's token shares the row of the token 32 before it.
  const auto is_guest = [&](int first) -> int {
    return kDim == 128 ? 0 : (thread / 4 ^ (first + thread) / 32) % 2;
  };
  const auto load = [&](int first) {
    return Unit{in_shared<uint4>(image + 16 * thread + 16 * first),
                scales[thread / 8 + first / 8 + 32 * is_guest(first)].bits};
  };
  Unit next = load(0);
#pragma unroll
  for (int first = 0; first < kUnits; first += kThreads) {
    if (!exists(first)) break;
    const auto [codes, scale] = next;
    if (first + kThreads < kUnits && exists(first + kThreads)) next = load(first + kThreads);
    const auto [chunk, twin] = WidenedUnit::of(codes, scale);
    uint32_t own = image + 16 * thread + 16 * first;
    if constexpr (kDim == 64) {
      own = (own ^ 64 * is_guest(first)) + 32 * 128 * is_guest(first);
      __syncwarp();
    }
    in_shared<uint4>(own) = chunk;
    in_shared<uint4>(kDim == 64 ? own ^ 64 : own + Ring<kDim>::kBlockBytes) = twin;
  }
}

// kUnfoldWarps pass each stage on from `landed` to `full`. Each of their threads also releases it,
// as compute-sanitizer can follow nothing less.
template <int kDim>
__device__ void unfold(Ring<kDim> ring, unsigned thread) {
  for (int count = 0;; ++count) {
    const RingCursor at{count % kPrefillStages, count / kPrefillStages % 2};
    ring.landed(at.stage).wait(at.lap);
    if (warp_uniform(ring.state().ends[at.stage])) return;
#pragma unroll 1
    for (int page = 0; page < 128 / kDim; ++page) {
      unfold_codes<kDim>(ring.address(at.stage) + page * ring.kPageBytes,
                         ring.state().scales[at.stage] + page * kPageTokens, thread);
    }
    publish_shared();
    __syncwarp();
    if (elect_one()) ring.full(at.stage).arrive();
    ring.empty(at.stage).arrive();
  }
}

}  // namespace warploom::cuda
