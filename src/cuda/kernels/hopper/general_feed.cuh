// How the pages of K and V get from the cache into the shared memory of `attend`.
#pragma once

#include "cuda/kernels/general.cuh"
#include "cuda/kernels/hopper/ptx.cuh"

namespace warploom::cuda {

inline constexpr int kWidenThreads = 96;

// A stage is one piece of a page's K or V, in blocks of 64 columns. A page takes the pieces of K,
// then those of V.
template <int kWidth>
struct PageRing {
  static constexpr int kStages = GeneralTiling{kWidth}.stages();
  static constexpr int kStageBytes = GeneralTiling{kWidth}.stage_bytes();
  static constexpr int kPieces = GeneralTiling{kWidth}.pieces();
  static constexpr int kCodeBlocks =
      kStageBytes / kSwizzledBytes / 2;  // Each lands in an even one.
  static constexpr int kScaleBytes = sizeof(Float16) * kPageTokens;

  // Shared memory beside the stages.
  struct State {
    uint64_t barriers[3 * kStages];
    alignas(16) char scales[kStages][kScaleBytes];
  };

  uint32_t base;
  Barrier barriers;  // Those of the State.
  RingCursor cursor;

  __device__ uint32_t address(int stage) const { return base + stage * kStageBytes; }
  __device__ uint32_t scales(int stage) const {
    return barriers.address() + offsetof(State, scales) + stage * kScaleBytes;
  }
  __device__ Barrier full(int stage) const { return barriers[stage]; }
  __device__ Barrier empty(int stage) const { return barriers[kStages + stage]; }
  // Its FP8 codes have arrived, and have yet to be widened.
  __device__ Barrier landed(int stage) const { return barriers[2 * kStages + stage]; }

  __device__ static int stages_of(const PagesWork& work) {
    return 2 * kPieces * (work.end_page - work.first_page);
  }

  __device__ RingCursor next() {
    const RingCursor at = cursor;
    cursor.advance(kStages);
    return at;
  }

  // Every consumer warp takes and releases every stage, even one that it does not read.
  __device__ int take() {
    const RingCursor at = next();
    const int stage = warp_uniform(at.stage);
    full(stage).wait(at.lap);
    return stage;
  }

  __device__ void release(int stage) const {
    __syncwarp();
    if (threadIdx.x % 32 == 0) empty(stage).arrive();
  }

  // `cached` is a head's K or V of a page.
  template <bool kFloat8>
  __device__ void fill(const char* cached, int piece, uint64_t policy) {
    const auto [stage, lap] = next();
    empty(stage).wait(lap ^ 1);
    if constexpr (kFloat8) {
      landed(stage).arrive_expecting(kCodeBlocks * kSwizzledBytes + kScaleBytes);
#pragma unroll
      for (int block = 0; block < kCodeBlocks; ++block) {
        copy_bulk(address(stage) + 2 * block * kSwizzledBytes,
                  cached + (piece * kCodeBlocks + block) * kSwizzledBytes, kSwizzledBytes,
                  landed(stage), policy);
      }
      copy_bulk(scales(stage), cached + kWidth * kPageTokens, kScaleBytes, landed(stage), policy);
    } else {
      full(stage).arrive_expecting(kStageBytes);
      copy_bulk(address(stage), cached + piece * kStageBytes, kStageBytes, full(stage), policy);
    }
  }
};

// One thread fills the ring.
template <int kWidth, bool kFloat8>
__device__ void fill_pages(const GeneralParams& p, PageRing<kWidth> ring) {
  for_each_work<kWidth>(p, [&](const PagesWork& work) {
    const PageId* ids = p.step->pages + work.item.first_page;
    const uint64_t policy = l2_policy(work.item.rows == 1);
    PageId next = __ldg(ids + work.first_page);
#pragma unroll 1
    for (int page = work.first_page; page < work.end_page; ++page) {
      const PageId id = next;
      next = __ldg(ids + min(page + 1, work.end_page - 1));
      if (!p.decodes_alone || page == work.last_position() / kPageTokens) {
        wait_for_previous_kernel();
      }
#pragma unroll
      for (int i = 0; i < 2 * ring.kPieces; ++i) {
        const int head = i / ring.kPieces * p.cache.kv_heads + work.kv_head;
        ring.template fill<kFloat8>(cached_head<kWidth, kFloat8>(p.cache, id, head),
                                    i % ring.kPieces, policy);
      }
    }
  });
  if (blockIdx.x == 0) wait_for_previous_kernel();
}

// A unit is 16 codes. Its chunk takes its place, and its twin the same place in the next block.
template <int kWidth>
__device__ void widen_stage(const PageRing<kWidth>& ring, int stage, unsigned thread) {
  constexpr int kBlockUnits = kSwizzledBytes / 16;
  constexpr int kUnits = PageRing<kWidth>::kCodeBlocks * kBlockUnits;
  constexpr int kAtOnce = 3;  // With more, a register spills.
#pragma unroll 1
  for (unsigned first = thread; first < kUnits; first += kAtOnce * kWidenThreads) {
    const auto unit = [&](int i) { return first + i * kWidenThreads; };
    const auto exists = [&](int i) { return unit(i) < kUnits; };
    const auto address = [&](int i) {
      return ring.address(stage) + 16 * unit(i) + unit(i) / kBlockUnits * kSwizzledBytes;
    };
    uint4 codes[kAtOnce] = {};
    uint32_t scales[kAtOnce] = {};
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (!exists(i)) continue;
      codes[i] = in_shared<uint4>(address(i));
      scales[i] = in_shared<uint16_t>(ring.scales(stage) + unit(i) / 8 % kPageTokens * 2);
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (!exists(i)) continue;
      const auto [chunk, twin] = WidenedUnit::of(codes[i], scales[i]);
      in_shared<uint4>(address(i)) = chunk;
      in_shared<uint4>(address(i) + kSwizzledBytes) = twin;
    }
  }
}

// kWidenThreads pass each stage on from `landed` to `full`. Each also releases it, as
// compute-sanitizer can follow nothing less.
template <int kWidth>
__device__ void widen_pages(const GeneralParams& p, PageRing<kWidth> ring, unsigned thread) {
  for_each_work<kWidth>(p, [&](const PagesWork& work) {
#pragma unroll 1
    for (int left = ring.stages_of(work); left > 0; --left) {
      const auto [stage, lap] = ring.next();
      ring.landed(stage).wait(lap);
      widen_stage(ring, stage, thread);
      publish_shared();
      ring.full(stage).arrive();
      ring.empty(stage).arrive();
    }
  });
}

}  // namespace warploom::cuda
