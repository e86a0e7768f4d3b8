// `attend` of portable/attention.h.
#include "cuda/kernels/general.cuh"
#include "cuda/kernels/portable/attention.cuh"

namespace warploom::cuda::portable {
namespace {

// Copies a tile of an FP8 cache through registers, and widens it on the way.
template <int kWidth>
class WideningFeed {
 public:
  // `cached` is a head's K or V of a page, and the tile begins with its token `first`.
  __device__ void start(const char* cached, int first, int keys) {
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      const auto [key, block, chunk] = Unit(i);
      const bool exists = static_cast<int>(key) < keys;
      const char* codes = cached + block * kSwizzledBytes + Layout::offset(first + key, chunk);
      const auto* scales = reinterpret_cast<const uint16_t*>(cached + kWidth * kPageTokens);
      codes_[i] = exists ? __ldcg(reinterpret_cast<const uint4*>(codes)) : uint4{};
      scales_[i] = exists ? __ldcg(scales + first + key) : 0;
    }
  }

  __device__ void land(uint32_t to) const {
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      const auto [key, block, chunk] = Unit(i);
      const WidenedUnit unit = WidenedUnit::of(codes_[i], scales_[i]);
      in_shared<uint4>(to + tile_offset<kKeys>(key, 16 * block + chunk)) = unit.chunk;
      in_shared<uint4>(to + tile_offset<kKeys>(key, 16 * block + chunk + Layout::kTwin)) =
          unit.twin;
    }
  }

 private:
  using Layout = CacheLayout<std::min(kWidth, 128), true>;
  static constexpr int kKeys = AttentionTiling{kWidth, kWidth, kLevel}.keys();
  static constexpr int kThreads = AttentionTiling{kWidth, kWidth, kLevel}.threads();
  static constexpr int kCopies = kKeys * kWidth / 16 / kThreads;

  struct Unit {
    unsigned key;
    unsigned block;  // Of 128 columns.
    unsigned chunk;

    __device__ explicit Unit(int copy) {
      const unsigned line = copy * (kThreads / Layout::kTwin) + threadIdx.x / Layout::kTwin;
      key = line % kKeys, block = kWidth > 128 ? line / kKeys : 0;
      chunk = threadIdx.x % Layout::kTwin;
    }
  };

  uint4 codes_[kCopies];
  uint32_t scales_[kCopies];
};

// A work's query rows from `first_row`: its tokens times the heads of the group.
template <typename T, int kWidth, bool kFloat8>
class PagedSource {
 public:
  static constexpr AttentionTiling kTiling{kWidth, kWidth, kLevel};

  __device__ PagedSource(const GeneralParams& params, const PagesWork& work, int first_row)
      : p_(params),
        work_(work),
        first_row_(first_row),
        pages_(params.step->pages + work.item.first_page) {}

  __device__ int token_of(int row) const {
    return (first_row_ + row) / p_.group - first_row_ / p_.group;
  }

  __device__ QueryPlace query(int row) const {
    const int token = work_.item.first_row + (first_row_ + row) / p_.group;
    return {query_at<T>(p_, token, head_of(row)), nullptr, p_.head_dim};
  }

  __device__ void start(int part, uint32_t to, int key, int keys) {
    const char* cached = head_in(key / kPageTokens, part);
    if constexpr (kFloat8) {
      feed_.start(cached, key % kPageTokens, keys);
    } else {
      feed_.start(batch(to, cached + key % kPageTokens * 128, keys));
    }
  }

  __device__ void land(int, uint32_t to) {
    if constexpr (kFloat8) {
      feed_.land(to);
    } else {
      feed_.land(batch(to, nullptr, 0));
    }
  }

  template <typename Rows>
  __device__ void store(int row, int first_col, const Rows& rows, int half) const {
    store_half<T, kWidth>(p_, work_.item, (first_row_ + row) / p_.group, head_of(row), first_col,
                          rows, half);
  }

  // One tile at a time is too little in flight where few blocks have work.
  __device__ void prefetch_pages() const {
    constexpr int kBytes = CacheLayout<kWidth, kFloat8>::kBytes;
#pragma unroll 1
    for (int i = 2 * work_.first_page + threadIdx.x / 32; i < 2 * work_.end_page;
         i += blockDim.x / 32) {
      const char* cached = head_in(i / 2, i % 2);
#pragma unroll 4
      for (int at = threadIdx.x % 32 * kPrefetchBytes; at < kBytes; at += 32 * kPrefetchBytes) {
        prefetch(cached + at);
      }
    }
  }

 private:
  using Batch = TileBatch<kTiling, kWidth>;

  __device__ int head_of(int row) const {
    return work_.kv_head * p_.group + (first_row_ + row) % p_.group;
  }

  __device__ const char* head_in(int page, int part) const {
    return cached_head<kWidth, kFloat8>(p_.cache, __ldg(pages_ + page),
                                        part * p_.cache.kv_heads + work_.kv_head);
  }

  // The cache is swizzled already.
  __device__ static auto batch(uint32_t to, const char* first, int keys) {
    return Batch::of(to, keys, [first](int key, int block, int) {
      return first + (block * kSwizzledBytes + key * 128 + threadIdx.x % 8 * 16);
    });
  }

  const GeneralParams& p_;
  const PagesWork& work_;
  int first_row_;
  const PageId* pages_;
  std::conditional_t<kFloat8, WideningFeed<kWidth>, Feed<Batch::kCopies>> feed_;
};

template <typename T, int kWidth, bool kFloat8>
__device__ void attend(const GeneralParams& p) {
  using Source = PagedSource<T, kWidth, kFloat8>;
  constexpr int kRows = AttentionTiling{kWidth, kWidth, kLevel}.rows();
  constexpr int kSegmentKeys = GeneralTiling{kWidth}.segment_pages() * kPageTokens;
  wait_for_previous_kernel();
  for_each_work<kWidth>(p, [&](const PagesWork& work) {
    const int rows = work.item.rows * p.group;
#pragma unroll 1
    for (int first = 0; first < rows; first += kRows) {
      Source source(p, work, first);
      if (p.decodes_alone && 16 * p.step->decode.count * p.cache.kv_heads <= gridDim.x &&
          (work.end_page - work.first_page) * kPageTokens <= kSegmentKeys) {
        source.prefetch_pages();
      }
      const int count = min(rows - first, kRows);
      const Sight sight{count,
                        work.item.first_position + first / p.group,
                        work.item.first_position + (first + count - 1) / p.group,
                        work.first_page * kPageTokens,
                        work.end_page * kPageTokens,
                        kSegmentKeys,
                        p.window,
                        p.cap_log2};
      Pass<OperandOf<T, kFloat8>, Source::kTiling>(sight, p.scale_log2, p.slack, p.merged)
          .run(source);
    }
  });
  let_next_kernel_start();
}

}  // namespace

#define WL_ATTEND(T, name, width, float8)                                 \
  extern "C" __global__ __launch_bounds__(                                \
      (AttentionTiling{width, width, kLevel}.threads()),                  \
      (AttentionTiling{width, width, kLevel}.resident_blocks())) void     \
      attend_##name##_##T(const __grid_constant__ GeneralParams params) { \
    attend<T, width, float8>(params);                                     \
  }
WARPLOOM_NARROW_FORMS(WL_ATTEND)
WARPLOOM_GENERAL_FORMS(WL_ATTEND)

}  // namespace warploom::cuda::portable
