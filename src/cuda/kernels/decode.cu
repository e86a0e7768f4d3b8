// The attention of attention.h for sequences with one row.
//
// Work: a persistent grid takes (item, KV head) pairs. One thread copies tiles of 128 keys through
//       a ring. Four warps each score 32 of the keys, trade the scores, all take the same softmax,
//       and each weigh a quarter of the values' columns. FP8 is widened in registers. The row's own
//       k and v go to the cache and straight into the ring. When there is too little work to fill
//       the GPU, an item is one segment, and the block that ends the row's last merges them all.
#include "cuda/kernels/decode_feed.cuh"
#include "cuda/kernels/mma.cuh"
#include "cuda/kernels/softmax.cuh"

namespace warploom::cuda {
namespace {

constexpr int kConsumers = 128;

// What the four warps trade.
template <int kDim>
struct Exchange {
  // For tiles in turn: [16 keys][lane], with the lane's pair of the first 8 and of the second.
  float4 scores[2][kKeyTile / 16][32];
  alignas(16) float results[kDecodeHeads][part_floats(kDim)];
  bool merges_parts;
};

// One DecodeWork. Lanes 4g to 4g + 3 of each warp have query head g.
template <typename T, int kDim, bool kFloat8>
class Row {
 public:
  // `tiles` counts those of the block.
  __device__ Row(const DecodeParams& params, const DecodeWork& work,
                 DecodeRing<kDim, kFloat8>& ring, Exchange<kDim>& exchange, int& tiles)
      : p_(params), work_(work), ring_(ring), exchange_(exchange), tiles_(tiles) {}

  __device__ void attend() {
    prepare();
#pragma unroll 1
    for (int tile = work_.first_tile; tile < work_.end_tile; ++tile, ++tiles_) {
      const RingCursor keys = ring_.next(), values = ring_.next();
      ring_.wait_full(keys);
      if (tile == own_tile()) {
        ring_.wait_full(values);
        insert_own(keys.stage, values.stage);
      }
      if (work_.reads(2 * tile + warp_ / 2)) score(ring_.address(keys.stage, warp_ / 2));
      ring_.release(keys);
      sync_warpgroup();
      weigh(tile);
      ring_.wait_full(values);
#pragma unroll
      for (int page = 0; page < 2; ++page) {
        if (work_.reads(2 * tile + page)) add_values(ring_.address(values.stage, page), page);
      }
      ring_.release(values);
      if ((tile + 1) % kSegmentTiles == 0 || tile + 1 == work_.end_tile) merge_segment();
    }
    finish();
  }

 private:
  using Operand = std::conditional_t<kFloat8, float16, T>;
  using Layout = CacheLayout<kDim, kFloat8>;
  using Entry = CacheEntry<T, kDim, kFloat8>;
  static constexpr int kChunks = Layout::kTwin / 4;  // Of V for each warp, and as many twins.

  __device__ static int lane() { return threadIdx.x % 32; }
  __device__ int own_tile() const { return work_.position() / kKeyTile; }
  __device__ int own_token() const { return work_.position() % kPageTokens; }
  __device__ int query_heads() const { return p_.group * p_.cache.kv_heads; }

  // The first lanes have the row's k, and the next its v.
  __device__ static bool has_value() { return threadIdx.x >= Entry::kLanes; }
  __device__ static bool has_entry() { return threadIdx.x < 2 * Entry::kLanes; }

  // Heads past the last repeat it.
  __device__ void prepare() {
    const PageId page =
        __ldg(p_.step->pages + work_.item.first_page + work_.position() / kPageTokens);
    wait_for_previous_kernel();
    const Query<T, kDim> query(p_, work_.item.first_row,
                               work_.first_head + min(lane() / 4, work_.heads - 1));
    if (warp_ == 0 && own_tile() < work_.end_tile) {
      const int head = work_.kv_head + (has_value() ? p_.cache.kv_heads : 0);
      entry_ = Entry(p_, work_.item.first_row, head);
      if (has_entry()) entry_.store(cached_head<kDim, kFloat8>(p_.cache, page, head), own_token());
    }
    query.template operand<Operand>(p_, [&](int i) -> uint32_t& { return queries_[i]; });
  }

  __device__ void insert_own(int keys, int values) const {
    const auto page_of = [&](int stage) {
      return &in_shared<char>(ring_.address(stage, work_.position() / kPageTokens % 2));
    };
    if (has_entry()) entry_.store(page_of(has_value() ? values : keys), own_token());
    Entry::template clear_after<kConsumers>(page_of(values), own_token());
    publish_shared();
    sync_warpgroup();
  }

  // Of 8 keys: this lane's pair of each chunk.
  __device__ static void load_keys(uint32_t (&keys)[kDim / 8], uint32_t page, int first_token) {
    uint32_t scales = 0;
    if (kFloat8) {
      scales = in_shared<uint16_t>(page + Layout::kScales + 2 * (first_token + lane() / 4)) * 0x10001U;
    }
#pragma unroll
    for (int first = 0; first < (kFloat8 ? 1 : 2) * Layout::kTwin; first += 4) {
      uint32_t words[4];
      load_matrices<false>(words, page + Layout::offset(first_token + lane() % 8, first + lane() / 8));
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if constexpr (kFloat8) {
          const uint2 pairs = widen(words[i], scales);
          keys[first + i] = pairs.x;
          keys[first + i + Layout::kTwin] = pairs.y;
        } else {
          keys[first + i] = words[i];
        }
      }
    }
  }

  __device__ void score(uint32_t page) const {
    Fragment scores[4];
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      uint32_t keys[kDim / 8];
      load_keys(keys, page, warp_ % 2 * 32 + 8 * j);
#pragma unroll
      for (int i = 0; i < kDim / 8; i += 2) {
        scores[j].add_product<Operand>(queries_[i], queries_[i + 1], keys[i], keys[i + 1]);
      }
    }
#pragma unroll
    for (int j = 0; j < 4; j += 2) {
      exchange_.scores[tiles_ % 2][2 * warp_ + j / 2][lane()] = {
          scores[j].at[0], scores[j].at[1], scores[j + 1].at[0], scores[j + 1].at[1]};
    }
  }

  // The mask covers the scores of a page that was not read.
  __device__ void weigh(int tile) {
    float scores[RowSoftmax::kScores];
#pragma unroll
    for (int i = 0; i < RowSoftmax::kScores; i += 4) {
      const float4 four = exchange_.scores[tiles_ % 2][i / 4][lane()];
      scores[i] = four.x, scores[i + 1] = four.y, scores[i + 2] = four.z, scores[i + 3] = four.w;
    }
    const auto score = [&](int i) -> float& { return scores[i]; };
    if (work_.masks(tile, p_.window)) {
      RowSoftmax::mask(score, work_.position() - tile * kKeyTile, p_.window);
    }
    softmax_.begin_tile(score, p_.scale_log2);
    softmax_.weigh<0, RowSoftmax::kScores>(score, p_.scale_log2);
#pragma unroll
    for (int j = 0; j < kKeyTile / 8; ++j) weights_[j] = pack<Operand>(scores[2 * j], scores[2 * j + 1]);
#pragma unroll
    for (int i = 0; i < 4 * kChunks; ++i) value(i) *= softmax_.shrink();
  }

  // Member i % 2 of this lane's pair of the warp's chunk i / 4, or of its twin if i / 2 is odd. In
  // FP8, a fragment has one member of both.
  __device__ float& value(int i) {
    return kFloat8 ? values_[i / 4][i % 2].at[i / 2 % 2] : values_[i / 4][i / 2 % 2].at[i % 2];
  }

  __device__ void add_values(uint32_t page, int page_in_tile) {
#pragma unroll
    for (int token = 0; token < kPageTokens; token += 32) {
      const uint32_t* weights = weights_ + (page_in_tile * kPageTokens + token) / 8;
#pragma unroll
      for (int chunk = 0; chunk < kChunks; ++chunk) {
        const auto address = [&](int twin) {
          return page + Layout::offset(token + lane(), warp_ * kChunks + chunk + twin);
        };
        uint32_t pairs[2][4];  // For each fragment and 8 tokens.
        load_matrices<true>(pairs[0], address(0));
        if constexpr (kFloat8) {
#pragma unroll
          for (int j = 0; j < 4; ++j) {
            const int first = token + 8 * j + lane() % 4 * 2;
            const uint2 both = widen(__byte_perm(pairs[0][j], 0, 0x3120),
                                     in_shared<uint32_t>(page + Layout::kScales + 2 * first));
            pairs[0][j] = both.x;
            pairs[1][j] = both.y;
          }
        } else {
          load_matrices<true>(pairs[1], address(Layout::kTwin));
        }
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const int j = i / 2 * 2;
          values_[chunk][i % 2].template add_product<Operand>(weights[j], weights[j + 1],
                                                              pairs[i % 2][j], pairs[i % 2][j + 1]);
        }
      }
    }
  }

  __device__ void merge_segment() {
    const Merge merge = softmax_.merge(softmax_.end_segment(), p_.scale_log2);
#pragma unroll
    for (int i = 0; i < 4 * kChunks; ++i) {
      merged_[i] = merge(merged_[i], value(i));
      value(i) = 0;
    }
  }

  __device__ float* part_of(int segment, int head) const {
    const int index = (work_.item.first_part + segment) * query_heads() + work_.first_head + head;
    return p_.parts + index * part_floats(kDim);
  }

  __device__ void store_part(float* part) const {
    if (lane() / 4 >= work_.heads) return;
#pragma unroll
    for (int i = 0; i < 4 * kChunks; i += 2) {
      const int chunk = warp_ * kChunks + i / 4 + i / 2 % 2 * Layout::kTwin;
      *reinterpret_cast<float2*>(part + chunk / 4 * 32 + lane() % 4 * 8 + chunk % 4 * 2) = {
          merged_[i], merged_[i + 1]};
    }
    if (warp_ == 0 && lane() % 4 == 0) {
      *reinterpret_cast<float2*>(part + kDim) = {softmax_.total().peak, softmax_.total().sum};
    }
  }

  __device__ void finish() const {
    const bool whole = work_.item.segment == kAllSegments;
    const int first = work_.first_key / kSegmentTokens;
    const int end = work_.position() / kSegmentTokens + 1;
    if (whole) {
      store_part(exchange_.results[lane() / 4]);
    } else {
      store_part(part_of(work_.item.segment, lane() / 4));
      sync_warpgroup();
      if (threadIdx.x == 0) exchange_.merges_parts = is_last_of(end - first);
    }
    sync_warpgroup();
    if (!whole && !exchange_.merges_parts) return;

    for (int index = threadIdx.x; index < work_.heads * kDim / 4; index += kConsumers) {
      const int head = index / (kDim / 4);
      const int col = index % (kDim / 4) * 4;
      Softmax total;
      float4 sum{};
      if (whole) {
        total.sum = exchange_.results[head][kDim + 1];
        sum = *reinterpret_cast<const float4*>(exchange_.results[head] + col);
      }
#pragma unroll 8
      for (int segment = first; segment < (whole ? 0 : end); ++segment) {
        const float* part = part_of(segment, head);
        const float2 softmax = __ldcg(reinterpret_cast<const float2*>(part + kDim));
        const float4 values = __ldcg(reinterpret_cast<const float4*>(part + col));
        const Merge merge(total, {softmax.x, softmax.y}, p_.scale_log2);
        sum = {merge(sum.x, values.x), merge(sum.y, values.y), merge(sum.z, values.z),
               merge(sum.w, values.w)};
      }
      const float inverse = fast_inverse(total.sum);
      store_output((work_.first_head + head) * kDim + col,
                   {sum.x * inverse, sum.y * inverse, sum.z * inverse, sum.w * inverse});
    }
  }

  // The last arrival wraps the count to 0.
  __device__ bool is_last_of(unsigned segments) const {
    auto* arrivals = reinterpret_cast<unsigned*>(p_.arrivals) +
                     work_.item.first_part * query_heads() + work_.first_head;
    __threadfence();
    const bool is_last = atomicInc(arrivals, segments - 1) == segments - 1;
    __threadfence();
    return is_last;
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
  const DecodeWork& work_;
  DecodeRing<kDim, kFloat8>& ring_;
  Exchange<kDim>& exchange_;
  int& tiles_;
  int warp_ = warp_index();

  Entry entry_;
  uint32_t queries_[kDim / 8];
  uint32_t weights_[kKeyTile / 8];
  Fragment values_[kChunks][2];  // Of this segment.
  float merged_[4 * kChunks] = {};
  RowSoftmax softmax_;
};

template <typename T, int kDim, bool kFloat8>
__device__ void decode(const DecodeParams& p) {
  __shared__ uint64_t barriers[2 * kDecodeMaxStages];
  __shared__ Exchange<kDim> exchange;
  static_assert(sizeof(barriers) + sizeof(exchange) <= kDecodeFixedBytes);
  extern __shared__ __align__(128) char shared[];
  DecodeRing<kDim, kFloat8> ring{static_cast<uint32_t>(warp_uniform(shared_address(shared))),
                                 Barrier::first_of(barriers), p.stages};

  let_next_kernel_start();
  if (threadIdx.x < p.stages) {
    ring.full(threadIdx.x).init(1);
    ring.empty(threadIdx.x).init(kConsumers / 32);
    Barrier::publish();
  }
  __syncthreads();

  // A block without work leaves at once, to make room for the next kernel's weights.
  if (warp_index() == kConsumers / 32) {
    if (elect_one()) produce(p, ring);
  } else {
    int tiles = 0;
    for_each_work(p, [&](const DecodeWork& work) {
      Row<T, kDim, kFloat8>(p, work, ring, exchange, tiles).attend();
    });
  }
}

}  // namespace

#ifndef WL_DECODE_BLOCKS
#define WL_DECODE_BLOCKS 2
#endif
#define WL_DECODE(name, T, dim, float8)                                                \
  extern "C" __global__ __launch_bounds__(kDecodeThreads, WL_DECODE_BLOCKS) void decode_##name##_##T( \
      const __grid_constant__ DecodeParams params) {                                   \
    decode<T, dim, float8>(params);                                                    \
  }
WARPLOOM_ATTENTION_FORMS(WL_DECODE)

}  // namespace warploom::cuda
