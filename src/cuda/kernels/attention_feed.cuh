// How attention's tiles of K and V get from the cache into shared memory.
#pragma once

#include "cuda/kernels/attention.h"
#include "cuda/kernels/codes.cuh"

namespace warploom::cuda {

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
    __builtin_assume(__isGlobal(p.step->items));  // Or else it may differ between lanes.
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

inline constexpr int kUnfoldWarps = 3;

// Shared memory beside the stages.
struct RingState {
  alignas(16) Float16 scales[kAttentionStages][kKeyTile];
  uint64_t barriers[3 * kAttentionStages];
  int filled;  // How many stages were filled in all; -1 until the last has been.
};

// A stage is one tile of K or of V: kDim / 64 blocks of [128 keys, 64 values].
template <int kDim>
struct Ring {
  static constexpr int kBlockBytes = 2 * kCacheBlockBytes;
  static constexpr int kStageBytes = kDim / 64 * kBlockBytes;

  uint32_t base;
  Barrier barriers;  // Those of the RingState.
  RingCursor cursor;

  __device__ uint32_t address(int stage) const { return base + stage * kStageBytes; }
  __device__ RingState& state() const {
    return in_shared<RingState>(barriers.address() - offsetof(RingState, barriers));
  }
  __device__ Barrier full(int stage) const { return barriers[stage]; }
  __device__ Barrier empty(int stage) const { return barriers[kAttentionStages + stage]; }
  // Its FP8 codes have arrived, and have yet to be unfolded.
  __device__ Barrier landed(int stage) const { return barriers[2 * kAttentionStages + stage]; }

  __device__ RingCursor next() {
    const RingCursor at = cursor;
    cursor.advance(kAttentionStages);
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

  // A warpgroup that works alone arrives for the other too.
  __device__ void release(int stage, bool alone) const {
    if (threadIdx.x % 32 == 0) empty(stage).arrive(alone ? 2 : 1);
  }
};

// Loads a stage from the two pages of its tile.
template <int kDim, bool kFloat8>
__device__ void fill(Ring<kDim>& ring, const char* const (&pages)[2], int offset, uint64_t policy) {
  const int stage = ring.next_empty();
  const Barrier barrier = kFloat8 ? ring.landed(stage) : ring.full(stage);
  barrier.arrive_expecting(2 * cached_head_bytes(kDim, kFloat8));
#pragma unroll
  for (int page = 0; page < 2; ++page) {
    const char* from = pages[page] + offset;
    const uint32_t to = ring.address(stage) + page * kCacheBlockBytes;
    if constexpr (kFloat8) {
      copy_bulk(to, from, kPageTokens * kDim, barrier, policy);
      copy_bulk(shared_address(ring.state().scales[stage] + page * kPageTokens),
                from + kPageTokens * kDim, kPageScaleBytes, barrier, policy);
    } else {
#pragma unroll
      for (int block = 0; block < kDim / 64; ++block) {
        copy_bulk(to + block * Ring<kDim>::kBlockBytes, from + block * kCacheBlockBytes,
                  kCacheBlockBytes, barrier, policy);
      }
    }
  }
}

// One thread fills the ring with K and V of each tile in turn.
template <int kDim, bool kFloat8>
__device__ void produce(const AttendParams& p, Ring<kDim> ring) {
  constexpr int kHeadBytes = cached_head_bytes(kDim, kFloat8);
  const int values_offset = p.cache.kv_heads * kHeadBytes;
  int filled = 0;
  for_each_work(p, [&](const Work& work) {
    const PageId* pages = p.step->pages + work.item.first_page;
    const int first_page = work.first_key / kPageTokens;
    const int last_page = work.last_position() / kPageTokens;
    const auto keys_of = [&](int page) {
      return p.cache.base +
             __ldg(pages + min(max(page, first_page), last_page)) * p.cache.page_stride +
             work.head * kHeadBytes;
    };
    if (filled == 0) {
      // The kernel ahead still writes to the cache, but L2 stays coherent.
      const int end_page = min(last_page + 1, 2 * (work.first_tile + kSegmentTiles));
#pragma unroll 1
      for (int page = 2 * work.first_tile; page < end_page; ++page) {
        prefetch_bulk(keys_of(page), kHeadBytes);
        prefetch_bulk(keys_of(page) + values_offset, kHeadBytes);
      }
      wait_for_previous_kernel();
    }
#pragma unroll 1
    for (int row = 0; row < work.item.rows; ++row) {
      const int64_t query =
          int64_t{work.item.first_row + row} * p.qkv_stride + work.head * p.group * kDim;
      prefetch_bulk(static_cast<const uint16_t*>(p.qkv) + query, 2 * p.group * kDim);
    }
    const uint64_t policy = l2_policy(work.item.rows == 1);
#pragma unroll 1
    for (int tile = work.first_tile; tile < work.end_tile; ++tile, filled += 2) {
      const char* const keys[2] = {keys_of(2 * tile), keys_of(2 * tile + 1)};
      fill<kDim, kFloat8>(ring, keys, 0, policy);
      fill<kDim, kFloat8>(ring, keys, values_offset, policy);
    }
  });
  if constexpr (kFloat8) {
    const int stage = ring.next_empty();
    ring.state().filled = filled;
    ring.landed(stage).arrive();
  }
}

// Turns the codes from `image` on into the 16-bit image. A thread writes over no codes but those
// that it has read. Both addresses are those of this thread's first 16 bytes.
template <int kDim>
__device__ void unfold_codes(uint32_t image, const Float16* scales, int thread) {
  constexpr int kThreads = 32 * kUnfoldWarps;
  // The two pages' codes are adjacent if each fills its half of a block.
  constexpr int kUnits = (kDim == 128 ? kKeyTile : kPageTokens) * kDim / 16;
  constexpr int kTwinBytes = 16 * kUnits;
  constexpr int kTwinTokens = kDim == 128 ? 0 : kPageTokens / 2;
  struct Unit {
    uint4 codes;
    uint16_t scales[2];
  };
  const auto exists = [&](int first) {
    return first + kThreads <= kUnits || first + thread < kUnits;
  };
  const auto load = [&](int first) {
    return Unit{in_shared<uint4>(image + 16 * first),
                {scales[first / 8].bits, scales[first / 8 + kTwinTokens].bits}};
  };
  Unit next = load(0);
#pragma unroll
  for (int first = 0; first < kUnits; first += kThreads) {
    if (!exists(first)) break;
    // Only one scale for each unit leaves the registers to load ahead.
    const auto [codes, own] = kTwinTokens == 0 ? next : load(first);
    if (first + kThreads < kUnits && exists(first + kThreads)) next = load(first + kThreads);
    in_shared<uint4>(image + 16 * first) = widen({codes.x, codes.y}, own[0]);
    in_shared<uint4>(image + 16 * first + kTwinBytes) = widen({codes.z, codes.w}, own[1]);
  }
}

// kUnfoldWarps pass each stage on from `landed` to `full`.
template <int kDim>
__device__ void unfold(Ring<kDim> ring, unsigned thread) {
  for (int count = 0;; ++count) {
    const RingCursor at{count % kAttentionStages, count / kAttentionStages % 2};
    ring.landed(at.stage).wait(at.lap);
    if (count == warp_uniform(*static_cast<volatile int*>(&ring.state().filled))) return;
#pragma unroll 1
    for (int page = 0; page < 128 / kDim; ++page) {
      unfold_codes<kDim>(ring.address(at.stage) + page * kCacheBlockBytes + 16 * thread,
                         ring.state().scales[at.stage] + page * kPageTokens + thread / 8, thread);
    }
    publish_shared();
    __syncwarp();
    if (elect_one()) ring.full(at.stage).arrive();
  }
}

}  // namespace warploom::cuda
