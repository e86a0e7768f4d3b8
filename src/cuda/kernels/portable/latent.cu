// `latent_decode` and `latent_prefill` of portable/attention.h.
#include "cuda/kernels/attention_work.cuh"
#include "cuda/kernels/latent.cuh"
#include "cuda/kernels/portable/attention.cuh"

namespace warploom::cuda::portable {
namespace {

constexpr AttentionTiling kAbsorbedTiling{kLatentWidth, kLatentRank, kLevel};
constexpr AttentionTiling kExpandedTiling{kExpandedDim, kPlainDim, kLevel};

template <typename T, typename Rows>
__device__ void store_normalized(T* to, const Rows& rows, int half) {
  const float inverse = fast_inverse(rows.softmax[half].total().sum);
#pragma unroll
  for (int j = 0; j < 4 * Rows::kVectors; ++j) {
    const float2 pair = rows.pair_of(half, j);
    reinterpret_cast<uint32_t*>(to)[4 * j + threadIdx.x % 4] =
        pack<T>(pair.x * inverse, pair.y * inverse);
  }
}

// An item's query rows from `first_row`: its tokens times the heads.
template <typename T>
class AbsorbedSource {
 public:
  __device__ AbsorbedSource(const LatentDecodeParams& params, const AttentionItem& item,
                            int first_row)
      : p_(params), item_(item), first_row_(first_row) {}

  __device__ int token_of(int row) const {
    return (first_row_ + row) / p_.heads - first_row_ / p_.heads;
  }

  __device__ QueryPlace query(int row) const {
    return {head_of(p_.latent_queries, row), head_of(p_.rotary_queries, row), kLatentWidth};
  }

  __device__ void start(int, uint32_t to, int key, int keys) {
    const PageId page = __ldg(p_.step->pages + item_.first_page + key / kPageTokens);
    feed_.start(batch(to, head_at<T>(p_.cache, page * kPageTokens + key % kPageTokens, 0), keys));
  }

  __device__ void land(int, uint32_t to) { feed_.land(batch(to, nullptr, 0)); }

  template <typename Rows>
  __device__ void store(int row, int first_col, const Rows& rows, int half) const {
    if (item_.segment == kAllSegments) {
      return store_normalized(head_of(p_.out, row) + first_col, rows, half);
    }
    auto* part =
        reinterpret_cast<float2*>(latent_part(p_, item_.part(), (first_row_ + row) % p_.heads));
    const int own = first_col / 2 + threadIdx.x % 4;
#pragma unroll
    for (int j = 0; j < 4 * Rows::kVectors; ++j) part[own + 4 * j] = rows.pair_of(half, j);
    const Softmax total = rows.softmax[half].total();
    if (own == 0) part[kLatentRank / 2] = {total.peak, total.sum};
  }

 private:
  using Batch = TileBatch<kAbsorbedTiling, kLatentWidth>;

  __device__ T* head_of(const HeadRows& rows, int row) const {
    return head_at<T>(rows, item_.first_row + (first_row_ + row) / p_.heads,
                      (first_row_ + row) % p_.heads);
  }

  __device__ auto batch(uint32_t to, const T* first, int keys) const {
    return Batch::of(to, keys, [this, first](int key, int block, int chunk) {
      return first + (key * p_.cache.row_stride + 64 * block + 8 * chunk);
    });
  }

  const LatentDecodeParams& p_;
  const AttentionItem& item_;
  int first_row_;
  Feed<Batch::kCopies> feed_;
};

// The pooled items are dealt like the others.
template <typename T>
__device__ void latent_decode(const LatentDecodeParams& p) {
  constexpr int kRows = AttentionTiling(kAbsorbedTiling).rows();
  wait_for_previous_kernel();
  const AttentionItems items{p.step->decode.items, p.step->decode.count + p.step->pooled};
  const int segment_tiles = latent_segment_tiles(p.heads);
  const WorkList list(items, latent_ways(p.heads), INT32_MAX, segment_tiles);
#pragma unroll 1
  for (int round = 0; list.has(round); ++round) {
    const Work work = list[round];
    const int end = min(work.item.rows * p.heads, (work.way + 1) * kLatentQueryTile);
#pragma unroll 1
    for (int first = work.way * kLatentQueryTile; first < end; first += kRows) {
      const int count = min(end - first, kRows);
      const Sight sight{count,
                        work.item.first_position + first / p.heads,
                        work.item.first_position + (first + count - 1) / p.heads,
                        work.first_tile * kKeyTile,
                        work.end_tile * kKeyTile,
                        segment_tiles * kKeyTile};
      AbsorbedSource<T> source(p, work.item, first);
      Pass<T, kAbsorbedTiling>(sight, p.scale_log2, p.slack, p.running).run(source);
    }
  }
  let_next_kernel_start();
}

// One head of an item's tokens from `first_row`.
template <typename T>
class ExpandedSource {
 public:
  __device__ ExpandedSource(const ExpandedParams<HeadRows>& params, const Work& work, int first_row)
      : p_(params),
        head_(work.way),
        first_row_(work.item.first_row + first_row),
        first_key_(work.item.first_page * kPageTokens) {}

  __device__ static int token_of(int row) { return row; }

  __device__ QueryPlace query(int row) const {
    const T* head = head_at<T>(p_.queries, first_row_ + row, head_);
    return {head, head + kPlainDim, kExpandedDim};
  }

  __device__ void start(int part, uint32_t to, int key, int keys) {
    part == 0 ? feed_.start(batch<kExpandedDim>(p_.plain_keys, to, key, keys))
              : feed_.start(batch<kPlainDim>(p_.values, to, key, keys));
  }

  __device__ void land(int part, uint32_t to) {
    part == 0 ? feed_.land(batch<kExpandedDim>(p_.plain_keys, to, 0, 0))
              : feed_.land(batch<kPlainDim>(p_.values, to, 0, 0));
  }

  template <typename Rows>
  __device__ void store(int row, int, const Rows& rows, int half) const {
    store_normalized(head_at<T>(p_.out, first_row_ + row, head_), rows, half);
  }

 private:
  // Columns past kPlainDim are the rotary keys'.
  template <int kCols>
  __device__ auto batch(const HeadRows& plain, uint32_t to, int first, int keys) const {
    const T* own = head_at<T>(plain, first_key_ + first, head_);
    const T* rotary = head_at<T>(p_.rotary_keys, first_key_ + first, 0);
    return TileBatch<kExpandedTiling, kCols>::of(
        to, keys, [this, &plain, own, rotary](int key, int block, int chunk) {
          return 64 * block < kPlainDim ? own + (key * plain.row_stride + 64 * block + 8 * chunk)
                                        : rotary + (key * p_.rotary_keys.row_stride + 8 * chunk);
        });
  }

  const ExpandedParams<HeadRows>& p_;
  int head_;
  int first_row_;
  int first_key_;  // Among the rows of the context.
  Feed<TileBatch<kExpandedTiling, kExpandedDim>::kCopies> feed_;
};

template <typename T>
__device__ void latent_prefill(const ExpandedParams<HeadRows>& p) {
  constexpr int kRows = AttentionTiling(kExpandedTiling).rows();
  constexpr int kEndless = 1 << 30;
  wait_for_previous_kernel();
  const WorkList list(p.step->prefill, p.heads, INT32_MAX);
#pragma unroll 1
  for (int round = 0; list.has(round); ++round) {
    const Work work = list[round];
#pragma unroll 1
    for (int first = 0; first < work.item.rows; first += kRows) {
      const int count = min(work.item.rows - first, kRows);
      const int position = work.item.first_position + first;
      const Sight sight{count, position, position + count - 1, 0, kEndless, kEndless};
      ExpandedSource<T> source(p, work, first);
      Pass<T, kExpandedTiling>(sight, p.scale_log2, p.slack, nullptr).run(source);
    }
  }
  let_next_kernel_start();
}

}  // namespace

#define WL_LATENT(T, name, Params, tiling)                                               \
  extern "C" __global__ __launch_bounds__(                                               \
      tiling.threads(),                                                                  \
      tiling.resident_blocks()) void name##_##T(const __grid_constant__ Params params) { \
    name<T>(params);                                                                     \
  }
WARPLOOM_TENSOR_DTYPES(WL_LATENT, latent_decode, LatentDecodeParams, kAbsorbedTiling)
WARPLOOM_TENSOR_DTYPES(WL_LATENT, latent_prefill, ExpandedParams<HeadRows>, kExpandedTiling)

}  // namespace warploom::cuda::portable
