// What decode's three other warps bring into shared memory: tiles of K and V, the queries, and the
// row's own k and v.
#pragma once

#include "cuda/kernels/attention_work.cuh"
#include "cuda/kernels/cache.cuh"
#include "cuda/kernels/hopper/ptx.cuh"

namespace warploom::cuda {

// One row with up to kDecodeHeads query heads of one KV head.
struct alignas(16) DecodeWork : Work {
  int kv_head;
  int first_head;
  int heads;  // 0 ends the block's work.

  __device__ int position() const { return item.first_position; }
  __device__ int own_tile() const { return position() / kKeyTile; }
  __device__ int own_token() const { return position() % kPageTokens; }
  __device__ bool reads(int page) const {
    return page >= first_key / kPageTokens && page <= position() / kPageTokens;
  }
};

template <typename Visit>
__device__ void for_each_work(const DecodeParams& p, Visit visit) {
  const AttentionItems items = p.step->decode;
  const WorkList list(items, p.cache.kv_heads * ceil_div(p.group, kDecodeHeads), p.window);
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
  static constexpr int kStages = decode_stages(kPageBytes);

  uint32_t base;
  Barrier barriers;
  RingCursor cursor;

  __device__ uint32_t address(int stage, int page) const {
    return base + (2 * stage + page) * kPageBytes;
  }
  __device__ Barrier full(int stage) const { return barriers[stage]; }
  __device__ Barrier empty(int stage) const { return barriers[kStages + stage]; }

  __device__ RingCursor next() {
    const RingCursor at = cursor;
    cursor.advance(kStages);
    return at;
  }

  __device__ void wait_full(RingCursor at) const { full(at.stage).wait(at.lap); }

  // Every thread that reads arrives, as compute-sanitizer can follow nothing less.
  __device__ void release(RingCursor at) const { empty(at.stage).arrive(); }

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

// Two places that one warp fills and the consumers empty, each with a `full` and an `empty`
// barrier.
template <typename Content>
struct Mailbox {
  Content contents[2];
  uint64_t barriers[4];

  __device__ Barrier barrier(int index) { return Barrier::at(barriers + index); }

  __device__ void init(int readers) {
    for (int i = 0; i < 4; ++i) barrier(i).init(i < 2 ? 32 : readers);
  }

  // Each side counts its own `turn`s.
  template <typename Write>
  __device__ void send(unsigned& turn, Write write) {
    barrier(2 + turn % 2).wait(turn / 2 % 2 ^ 1);
    write(contents[turn % 2]);
    barrier(turn++ % 2).arrive();
  }

  template <typename Read>
  __device__ void receive(unsigned& turn, Read read) {
    barrier(turn % 2).wait(turn / 2 % 2);
    read(contents[turn % 2]);
    barrier(2 + turn++ % 2).arrive();
  }
};

// Lanes 4g to 4g + 3 have head g. Heads past the last repeat it.
template <int kDim>
struct Queries {
  DecodeWork work;
  uint4 pairs[kDim / 32][32];  // As Query::operand gives them.
};

template <typename T, typename Operand, int kDim>
__device__ void send_queries(const DecodeParams& p, Mailbox<Queries<kDim>>& mailbox) {
  const int lane = threadIdx.x % 32;
  unsigned turn = 0;
  for_each_work(p, [&](const DecodeWork& work) {
    wait_for_previous_kernel();
    uint32_t pairs[kDim / 8];
    Query<T, kDim>(p, work.item.first_row, work.first_head + min(lane / 4, work.heads - 1))
        .template operand<Operand>(p, [&](int i) -> uint32_t& { return pairs[i]; });
    mailbox.send(turn, [&](Queries<kDim>& queries) {
      if (lane == 0) queries.work = work;
#pragma unroll
      for (int i = 0; i < kDim / 8; i += 4) {
        queries.pairs[i / 4][lane] = {pairs[i], pairs[i + 1], pairs[i + 2], pairs[i + 3]};
      }
    });
  });
  mailbox.send(turn, [&](Queries<kDim>& queries) {
    if (lane == 0) queries.work.heads = 0;
  });
}

// The lanes of k, then those of v.
template <typename Entry>
struct OwnEntries {
  Entry of_lane[2 * Entry::kLanes];
};

// Stores the row's k and v in the cache, and sends them, for each work that reaches the row.
template <typename T, int kDim, bool kFloat8, typename Entry = CacheEntry<T, kDim, kFloat8>>
__device__ void send_entries(const DecodeParams& p, Mailbox<OwnEntries<Entry>>& mailbox) {
  const int lane = threadIdx.x % 32;
  const bool has_entry = lane < 2 * Entry::kLanes;
  unsigned turn = 0;
  for_each_work(p, [&](const DecodeWork& work) {
    if (work.own_tile() >= work.end_tile) return;
    const PageId page = __ldg(p.step->pages + work.item.first_page + work.position() / kPageTokens);
    const int head = work.kv_head + (lane < Entry::kLanes ? 0 : p.cache.kv_heads);
    wait_for_previous_kernel();
    const Entry entry(p, work.item.first_row, head);
    mailbox.send(turn, [&](OwnEntries<Entry>& entries) {
      if (has_entry) entries.of_lane[lane] = entry;
    });
    if (has_entry) entry.store(cached_head<kDim, kFloat8>(p.cache, page, head), work.own_token());
  });
}

}  // namespace warploom::cuda
