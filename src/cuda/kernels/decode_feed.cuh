// How decode's tiles of K and V get from the cache into shared memory.
#pragma once

#include "cuda/kernels/attention_work.cuh"
#include "cuda/kernels/cache.cuh"

namespace warploom::cuda {

// One row with up to kDecodeHeads query heads of one KV head.
struct DecodeWork : Work {
  int kv_head;
  int first_head;
  int heads;

  __device__ int position() const { return item.first_position; }
  __device__ bool reads(int page) const {
    return page >= first_key / kPageTokens && page <= position() / kPageTokens;
  }
};

template <typename Visit>
__device__ void for_each_work(const DecodeParams& p, Visit visit) {
  const WorkList list(p.step->decode, p.cache.kv_heads * ceil_div(p.group, kDecodeHeads), p.window);
  for (int round = 0; list.has(round); ++round) {
    const Work work = list[round];
    if (work.first_tile >= work.end_tile) continue;
    const int kv_head = work.way % p.cache.kv_heads;
    const int skipped = work.way / p.cache.kv_heads * kDecodeHeads;
    visit(DecodeWork{work, kv_head, kv_head * p.group + skipped,
                     min(kDecodeHeads, p.group - skipped)});
  }
}

// A stage is one tile of K or of V: its two pages, as they lie in the cache.
template <int kDim, bool kFloat8>
struct DecodeRing {
  static constexpr int kPageBytes = CacheLayout<kDim, kFloat8>::kBytes;

  uint32_t base;
  Barrier barriers;
  int stages;
  RingCursor cursor;

  __device__ uint32_t address(int stage, int page) const {
    return base + (2 * stage + page) * kPageBytes;
  }
  __device__ Barrier full(int stage) const { return barriers[stage]; }
  __device__ Barrier empty(int stage) const { return barriers[kDecodeMaxStages + stage]; }

  __device__ RingCursor next() {
    const RingCursor at = cursor;
    cursor.advance(stages);
    return at;
  }

  __device__ void wait_full(RingCursor at) const { full(at.stage).wait(at.lap); }

  __device__ void release(RingCursor at) const {
    __syncwarp();
    if (threadIdx.x % 32 == 0) empty(at.stage).arrive();
  }

  // Loads the first `tokens` of each page.
  __device__ void fill(const char* const (&pages)[2], const int (&tokens)[2], int offset) {
    using Layout = CacheLayout<kDim, kFloat8>;
    const auto block_bytes = [&](int page) { return 128 * min(tokens[page], Layout::kBlockRows); };
    const auto bytes = [&](int page) {
      return Layout::kBlocks * block_bytes(page) + (tokens[page] > 0 ? Layout::kScaleBytes : 0);
    };
    const uint64_t policy = l2_policy(true);
    const RingCursor at = next();
    empty(at.stage).wait(at.lap ^ 1);
    full(at.stage).arrive_expecting(bytes(0) + bytes(1));
#pragma unroll
    for (int page = 0; page < 2; ++page) {
      const auto copy = [&](int first, int count) {
        copy_bulk(address(at.stage, page) + first, pages[page] + offset + first, count,
                  full(at.stage), policy);
      };
      if (tokens[page] >= Layout::kBlockRows) {
        copy(0, kPageBytes);
      } else if (tokens[page] > 0) {
#pragma unroll
        for (int block = 0; block < Layout::kBlocks; ++block) {
          copy(block * Layout::kBlockBytes, block_bytes(page));
        }
        if (kFloat8) copy(Layout::kScales, Layout::kScaleBytes);
      }
    }
  }
};

// One thread fills the ring with K and V of each tile in turn, short of the row's own token.
template <int kDim, bool kFloat8>
__device__ void produce(const DecodeParams& p, DecodeRing<kDim, kFloat8> ring) {
  for_each_work(p, [&](const DecodeWork& work) {
    const PageId* page_ids = p.step->pages + work.item.first_page;
    if (p.after_store_kv) wait_for_previous_kernel();
    prefetch_bulk(static_cast<const uint16_t*>(p.qkv) +
                      int64_t{work.item.first_row} * p.qkv_stride + work.first_head * kDim,
                  2 * work.heads * kDim);
#pragma unroll 1
    for (int tile = work.first_tile; tile < work.end_tile; ++tile) {
      const char* pages[2];
      int tokens[2];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int page = 2 * tile + i;
        const bool reads = work.reads(page);
        pages[i] =
            cached_head<kDim, kFloat8>(p.cache, reads ? __ldg(page_ids + page) : 0, work.kv_head);
        tokens[i] = reads ? work.position() - page * kPageTokens : 0;
      }
      ring.fill(pages, tokens, 0);
      ring.fill(pages, tokens, p.cache.kv_heads * ring.kPageBytes);
    }
  });
  if (blockIdx.x == 0) wait_for_previous_kernel();
}

}  // namespace warploom::cuda
