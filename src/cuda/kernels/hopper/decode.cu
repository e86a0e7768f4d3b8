// The attention of attention.h for sequences with one row.
//
// Work: a persistent grid takes (item, KV head) pairs. One thread copies tiles of 128 keys through
//       a ring, and two warps prepare the next pair's queries and the row's own k and v. Four warps
//       each score 32 of the keys, trade the scores, all take the same softmax, and each weigh a
//       quarter of the values' columns. K and V are the products' left side, and FP8 is widened in
//       registers. When there is too little work to fill the GPU, an item is one segment, and the
//       block that ends the row's last merges them all.
#include "cuda/kernels/hopper/decode_feed.cuh"
#include "cuda/kernels/mma.cuh"
#include "cuda/kernels/softmax.cuh"

namespace warploom::cuda {
namespace {

constexpr int kConsumers = 128;

// Shared memory beside the ring.
template <typename T, int kDim, bool kFloat8>
struct Shared {
  // What the four warps trade, in two buffers that take turns: a tile's scores, or a work's values.
  alignas(16) float traded[2][kDecodeHeads * kKeyTile];
  Mailbox<Queries<kDim>> queries;
  Mailbox<OwnEntries<CacheEntry<T, kDim, kFloat8>>> entries;
  uint64_t ring_barriers[2 * DecodeRing<kDim, kFloat8>::kStages];
  bool merges_parts;
};

// Lanes 4g to 4g + 3 of each warp have the queries, scores and weights of head g. In a product's
// result, lane 4g + t has heads 2t and 2t + 1.
template <typename T, int kDim, bool kFloat8>
class Consumer {
 public:
  using Operand = std::conditional_t<kFloat8, float16, T>;

  __device__ Consumer(const DecodeParams& params, DecodeRing<kDim, kFloat8> ring,
                      Shared<T, kDim, kFloat8>& shared)
      : p_(params), ring_(ring), shared_(shared) {}

  __device__ void run() {
    while (receive_work()) {
      softmax_ = {};
#pragma unroll
      for (int i = 0; i < 4 * kChunks; ++i) values_[i / 4][i % 4] = merged_[i / 4][i % 4] = 0;
#pragma unroll 1
      for (int tile = work_.first_tile; tile < work_.end_tile; ++tile) attend(tile);
      if (work_.item.segment == kAllSegments) {
        finish_row();
      } else {
        finish_part();
      }
    }
  }

 private:
  using Layout = CacheLayout<kDim, kFloat8>;
  using Entry = CacheEntry<T, kDim, kFloat8>;
  static constexpr int kChunks = Layout::kTwin / 4;  // Of V for each warp, and as many twins.

  __device__ int query_heads() const { return p_.group * p_.cache.kv_heads; }
  // The lane that has the softmax of a result's element.
  __device__ int lane_for(int element) const { return lane_ % 4 * 8 + element % 2 * 4; }

  __device__ bool receive_work() {
    shared_.queries.receive(works_, [&](const Queries<kDim>& queries) {
      work_ = queries.work;
#pragma unroll
      for (int i = 0; i < kDim / 8; i += 4) {
        const uint4 four = queries.pairs[i / 4][lane_];
        queries_[i] = four.x, queries_[i + 1] = four.y;
        queries_[i + 2] = four.z, queries_[i + 3] = four.w;
      }
    });
    return warp_uniform(work_.heads) > 0;
  }

  __device__ void attend(int tile) {
    float* scores = shared_.traded[trades_++ % 2];
    const RingCursor keys = ring_.next(), values = ring_.next();
    ring_.wait_full(keys);
    if (tile == work_.own_tile()) {
      ring_.wait_full(values);
      insert_own(keys.stage, values.stage);
    }
    if (work_.reads(2 * tile + warp_ / 2)) score(ring_.address(keys.stage, warp_ / 2), scores);
    ring_.release(keys);
    sync_warpgroup();
    weigh(tile, scores);
    ring_.wait_full(values);
#pragma unroll
    for (int page = 0; page < 2; ++page) {
      if (!work_.reads(2 * tile + page)) continue;
      add_values(ring_.address(values.stage, page), weights_ + page * kPageTokens / 8);
    }
    ring_.release(values);
    if ((tile + 1) % kSegmentTiles == 0 || tile + 1 == work_.end_tile) merge_segment();
  }

  __device__ void insert_own(int keys, int values) {
    const auto page_of = [&](int stage) {
      return &in_shared<char>(ring_.address(stage, work_.position() / kPageTokens % 2));
    };
    shared_.entries.receive(entries_, [&](const OwnEntries<Entry>& entries) {
      if (threadIdx.x >= 2 * Entry::kLanes) return;
      const Entry entry = entries.of_lane[lane_];
      entry.store(page_of(lane_ < Entry::kLanes ? keys : values), work_.own_token());
    });
    Entry::template clear_after<kConsumers>(page_of(values), work_.own_token());
    publish_shared();
    sync_warpgroup();
  }

  // Where the scores of keys `key` and `key + 8` lie among those of their 16 keys, free of
  // conflicts.
  __device__ static int score_at(int head, int key) {
    return (16 * head + 2 * key) ^ (head / 2 * 8);
  }

  // Two products of 16 keys, side by side.
  __device__ void score(uint32_t page, float* scores) const {
    constexpr int kLoads = kFloat8 ? kDim / 32 : kDim / 16;
    const int first_token = warp_ % 2 * 32;
    const int own = Layout::offset(first_token + lane_ % 16, lane_ / 16);
    uint32_t loaded[2][kLoads][4];
    uint32_t scales[4];  // For each 8 keys.
#pragma unroll
    for (int i = 0; i < 2 * kLoads; ++i) {
      load_matrices(loaded[i % 2][i / 2], page + (own ^ Layout::offset(i % 2 * 16, i / 2 * 2)));
    }
#pragma unroll
    for (int j = 0; kFloat8 && j < 4; ++j) {
      const int token = first_token + 8 * j + lane_ / 4;
      scales[j] = in_shared<uint16_t>(page + Layout::kScales + 2 * token) * 0x10001U;
    }
    float sums[2][4] = {};
#pragma unroll
    for (int step = 0; step < kDim / 16; ++step) {
#pragma unroll
      for (int side = 0; side < 2; ++side) {
        uint32_t keys[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          keys[i] = loaded[side][step % kLoads][i];
          if constexpr (kFloat8) {
            const uint2 both = widen(keys[i], scales[2 * side + i % 2]);
            keys[i] = step < kLoads ? both.x : both.y;
          }
        }
        add_product<Operand>(sums[side], keys, queries_ + 2 * step);
      }
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int at =
          (2 * warp_ + i / 2) * 16 * kDecodeHeads + score_at(lane_ % 4 * 2 + i % 2, lane_ / 4);
      *reinterpret_cast<float2*>(scores + at) = {sums[i / 2][i % 2], sums[i / 2][i % 2 + 2]};
    }
  }

  // The scores of a page that was not read are all hidden.
  __device__ void weigh(int tile, const float* traded) {
    float scores[RowSoftmax::kScores];
#pragma unroll
    for (int i = 0; i < RowSoftmax::kScores; i += 4) {
      const float4 four = *reinterpret_cast<const float4*>(traded + 4 * i * kDecodeHeads +
                                                           score_at(lane_ / 4, lane_ % 4 * 2));
      scores[i] = four.x, scores[i + 1] = four.z, scores[i + 2] = four.y, scores[i + 3] = four.w;
    }
    const auto score = [&](int i) -> float& { return scores[i]; };
    const int own_key = work_.position() - tile * kKeyTile;
    if (work_.ends_in(tile)) RowSoftmax::hide_after(score, own_key);
    if (work_.begins_in(tile, p_.window)) RowSoftmax::hide_before(score, own_key - p_.window + 1);
    if (__any_sync(kWholeWarp, softmax_.may_raise_peak(score, p_.slack))) {
      softmax_.raise_peak(score, p_.slack, p_.scale_log2);
      const float shrinks[2] = {__shfl_sync(kWholeWarp, softmax_.shrink(), lane_for(0)),
                                __shfl_sync(kWholeWarp, softmax_.shrink(), lane_for(1))};
#pragma unroll
      for (int i = 0; i < 4 * kChunks; ++i) values_[i / 4][i % 4] *= shrinks[i % 2];
    } else {
      softmax_.keep_peak();
    }
    softmax_.weigh<0, RowSoftmax::kScores>(score, p_.scale_log2);
#pragma unroll
    for (int j = 0; j < kKeyTile / 8; ++j)
      weights_[j] = pack<Operand>(scores[2 * j], scores[2 * j + 1]);
  }

  // A product's 16 rows are a chunk and its twin: see `col_of`.
  __device__ void add_values(uint32_t page, const uint32_t* weights) {
    constexpr int kLoadTokens = kFloat8 ? 32 : 16;
    constexpr int kLoads = kPageTokens / kLoadTokens;
    const int own = kFloat8 ? Layout::offset(lane_, warp_ * kChunks)
                            : Layout::offset(lane_ / 16 * 8 + lane_ % 8,
                                             warp_ * kChunks + lane_ / 8 % 2 * Layout::kTwin);
    uint32_t loaded[kLoads][kChunks][4];
    uint32_t scales[kLoads][4];
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
#pragma unroll
      for (int chunk = 0; chunk < kChunks; ++chunk) {
        load_matrices<true>(loaded[i][chunk],
                            page + (own ^ Layout::offset(i * kLoadTokens, chunk)));
      }
      if (kFloat8) load_matrices(scales[i], page + Layout::kScales + 2 * (32 * i + lane_ / 8 * 8));
    }
#pragma unroll
    for (int step = 0; step < kPageTokens / 16; ++step) {
#pragma unroll
      for (int chunk = 0; chunk < kChunks; ++chunk) {
        if constexpr (kFloat8) {
          const auto eight = [&](int j) {
            return widen(__byte_perm(loaded[j / 4][chunk][j % 4], 0, 0x3120), scales[j / 4][j % 4]);
          };
          const uint2 first = eight(2 * step), second = eight(2 * step + 1);
          add_product<Operand>(values_[chunk], {first.x, first.y, second.x, second.y},
                               weights + 2 * step);
        } else {
          add_product<Operand>(values_[chunk], loaded[step][chunk], weights + 2 * step);
        }
      }
    }
  }

  // The output column of this lane's upper or lower row of a product with V.
  __device__ int col_of(int own_chunk, int lower) const {
    const int odd = lane_ / 4 % 2;
    const int chunk = warp_ * kChunks + own_chunk + (kFloat8 ? odd : lower) * Layout::kTwin;
    return chunk / 4 * 32 + lane_ / 8 * 8 + chunk % 4 * 2 + (kFloat8 ? lower : odd);
  }

  __device__ void merge_segment() {
    const Merge own = softmax_.merge(softmax_.end_segment(), p_.scale_log2);
    const Merge merges[2] = {own.of_lane(lane_for(0)), own.of_lane(lane_for(1))};
#pragma unroll
    for (int i = 0; i < 4 * kChunks; ++i) {
      merged_[i / 4][i % 4] = merges[i % 2](merged_[i / 4][i % 4], values_[i / 4][i % 4]);
      values_[i / 4][i % 4] = 0;
    }
  }

  // Writes the merged values of each head that exists, `stride` apart.
  __device__ void store_values(float* to, int stride, const float (&factors)[2]) const {
#pragma unroll
    for (int i = 0; i < 4 * kChunks; ++i) {
      const int head = lane_ % 4 * 2 + i % 2;
      if (head >= work_.heads) continue;
      to[head * stride + col_of(i / 4, i / 2 % 2)] = merged_[i / 4][i % 4] * factors[i % 2];
    }
  }

  // Calls values_of(head, col) for four columns at a time, and writes them to the output.
  template <typename Values>
  __device__ void store_heads(Values values_of) const {
#pragma unroll 1
    for (int index = threadIdx.x; index < work_.heads * kDim / 4; index += kConsumers) {
      store_output(work_.first_head * kDim + 4 * index,
                   values_of(index / (kDim / 4), index % (kDim / 4) * 4));
    }
  }

  __device__ void finish_row() {
    float* values = shared_.traded[trades_++ % 2];
    const int head = work_.first_head + min(static_cast<int>(lane_ / 4), work_.heads - 1);
    const float inverse = normalizer(softmax_.total(), p_.sink_of(head), p_.scale_log2);
    store_values(values, kDim,
                 {__shfl_sync(kWholeWarp, inverse, lane_for(0)),
                  __shfl_sync(kWholeWarp, inverse, lane_for(1))});
    sync_warpgroup();
    store_heads([&](int head, int col) {
      return *reinterpret_cast<const float4*>(values + head * kDim + col);
    });
  }

  __device__ float* part_of(int segment, int head) const {
    const int index = (work_.item.first_part + segment) * query_heads() + work_.first_head + head;
    return p_.parts + index * part_floats(kDim);
  }

  __device__ void finish_part() const {
    store_values(part_of(work_.item.segment, 0), part_floats(kDim), {1, 1});
    if (threadIdx.x % 4 == 0 && threadIdx.x / 4 < work_.heads) {
      *reinterpret_cast<float2*>(part_of(work_.item.segment, lane_ / 4) + kDim) = {
          softmax_.total().peak, softmax_.total().sum};
    }
    const int first = work_.first_key / kSegmentTokens;
    const int end = work_.position() / kSegmentTokens + 1;
    sync_warpgroup();
    if (threadIdx.x == 0) shared_.merges_parts = is_last_of(end - first);
    sync_warpgroup();
    if (!shared_.merges_parts) return;

    store_heads([&](int head, int col) {
      return merge_parts<kDim>(part_of(first, head), query_heads(), col, end - first, p_.scale_log2,
                               p_.sink_of(work_.first_head + head));
    });
  }

  __device__ bool is_last_of(unsigned segments) const {
    auto* arrivals = reinterpret_cast<unsigned*>(p_.arrivals) +
                     work_.item.first_part * query_heads() + work_.first_head;
    return count_arrival(arrivals, segments - 1) == segments - 1;
  }

  // For codes, a warp holds one head.
  __device__ void store_output(int col, float4 out) const {
    const int row = work_.item.first_row;
    if (kDim != kFloat8Block || p_.codes.data == nullptr) {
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

  const DecodeParams& p_;
  DecodeRing<kDim, kFloat8> ring_;
  Shared<T, kDim, kFloat8>& shared_;
  unsigned warp_ = warp_index();
  unsigned lane_ = opaque(threadIdx.x % 32);
  unsigned works_ = 0;
  unsigned entries_ = 0;
  unsigned trades_ = 0;

  DecodeWork work_;
  uint32_t queries_[kDim / 8];
  uint32_t weights_[kKeyTile / 8];
  float values_[kChunks][4];  // Of this segment.
  float merged_[kChunks][4];
  RowSoftmax softmax_;
};

template <typename T, int kDim, bool kFloat8>
__device__ void decode(const DecodeParams& p) {
  using Consumer = Consumer<T, kDim, kFloat8>;
  __shared__ Shared<T, kDim, kFloat8> state;
  extern __shared__ __align__(128) char stages[];
  auto& shared = in_shared<decltype(state)>(warp_uniform(shared_address(&state)));
  const DecodeRing<kDim, kFloat8> ring{static_cast<uint32_t>(warp_uniform(shared_address(stages))),
                                       Barrier::at(shared.ring_barriers)};

  let_next_kernel_start();
  if (threadIdx.x < ring.kStages) {
    ring.full(threadIdx.x).init(1);
    ring.empty(threadIdx.x).init(kConsumers);
    Barrier::publish();
  }
  if (threadIdx.x == 32) shared.queries.init(kConsumers);
  if (threadIdx.x == 64) shared.entries.init(kConsumers);
  __syncthreads();

  // A block without work leaves at once, to make room for the next kernel's weights.
  const int helper = warp_index() - kConsumers / 32;
  if (helper < 0) {
    Consumer(p, ring, shared).run();
  } else if (helper == 0) {
    send_queries<T, typename Consumer::Operand>(p, shared.queries);
  } else if (helper == 1) {
    send_entries<T, kDim, kFloat8>(p, shared.entries);
  } else if (elect_one()) {
    produce(p, ring);
  }
}

}  // namespace

#define WL_DECODE(name, T, dim, float8)                                                            \
  extern "C" __global__ __launch_bounds__(kDecodeThreads, kDecodeBlocks) void decode_##name##_##T( \
      const __grid_constant__ DecodeParams params) {                                               \
    decode<T, dim, float8>(params);                                                                \
  }
WARPLOOM_ATTENTION_FORMS(WL_DECODE)

}  // namespace warploom::cuda
