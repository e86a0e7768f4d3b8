#include <type_traits>

#include "cuda/kernels/codes.cuh"
#include "cuda/kernels/head.cuh"

namespace warploom::cuda {
namespace {

// One head's K or V in one page.
template <int kDim, bool kFloat8>
struct CachedHead {
  static constexpr int kCodeBytes = kPageTokens * kDim;
  using Eight = std::conditional_t<kFloat8, uint2, uint4>;

  char* base;

  __device__ CachedHead(char* page, int head)
      : base(page + head * cached_head_bytes(kDim, kFloat8)) {}

  __device__ Eight& eight(int token, int col) const {
    const int at = col / 64 * kCacheBlockBytes + token * 128 + ((col % 64 / 8) ^ (token % 8)) * 16;
    return *reinterpret_cast<Eight*>(base + (kFloat8 ? at % kCodeBytes + at / kCodeBytes * 8 : at));
  }

  __device__ Float16& scale(int token) const {
    return reinterpret_cast<Float16*>(base + kCodeBytes)[token];
  }
};

// From a lane's 8 neighbouring values to 8 neighbouring columns of the cache.
__device__ Vector in_cache_order(const Vector& values) {
  Vector result;
#pragma unroll
  for (int member = 0; member < 2; ++member) {
    const auto bits = [&](int pair) { return __float_as_uint(values.at[2 * pair + member]); };
    const uint4 got = transpose_quad({bits(0), bits(1), bits(2), bits(3)});
    result.at[member] = __uint_as_float(got.x);
    result.at[2 + member] = __uint_as_float(got.y);
    result.at[4 + member] = __uint_as_float(got.z);
    result.at[6 + member] = __uint_as_float(got.w);
  }
  return result;
}

template <typename T, int kDim, bool kFloat8>
__device__ void store_kv(const StoreKvParams& p) {
  constexpr int kLanes = kDim / 16;
  constexpr int kHeadsAtOnce = kStoreKvThreads / kLanes;
  using Head = Head<kDim, kLanes>;
  let_next_kernel_start();
  if (blockIdx.x >= p.step->row_count) return;
  const DeviceRow row = p.step->rows[blockIdx.x];
  const int token = row.position % kPageTokens;
  const int heads = 2 * p.cache.kv_heads;
  char* page = p.cache.base + row.page * p.cache.page_stride;
  const T* kv =
      static_cast<const T*>(p.qkv) + int64_t{blockIdx.x} * p.qkv_stride + p.query_heads * kDim;
  wait_for_previous_kernel();
  const Head angles = Head::angles_of(p.keys, blockIdx.x);

  // Whole warps stay in the loop, for the shuffles.
  for (int index = threadIdx.x / kLanes; index < round_up(heads, 32 / kLanes);
       index += kHeadsAtOnce) {
    Head head = Head::load(kv + min(index, heads - 1) * kDim);
    if (__any_sync(kWholeWarp, index < p.cache.kv_heads)) {
      const Head key = head.transformed(p.keys, angles);
      if (index < p.cache.kv_heads) head = key;
    }
    const Float16 scale = kFloat8 ? cache_scale(head.largest()) : Float16{};
    const CachedHead<kDim, kFloat8> cached(page, index);
#pragma unroll
    for (int i = 0; i < Head::kVectors; ++i) {
      const Vector values = in_cache_order(head.vectors[i]);
      if (index >= heads) continue;
      if constexpr (kFloat8) {
        cached.eight(token, Head::col(i)) = Quantizer(to_float(scale))(values);
        if (Head::col(i) == 0) cached.scale(token) = scale;
      } else {
        values.store(reinterpret_cast<T*>(&cached.eight(token, Head::col(i))));
      }
    }
  }

  if (row.clears_tail == 0) return;
  for (int head = p.cache.kv_heads; head < heads; ++head) {
    const CachedHead<kDim, kFloat8> cached(page, head);
    for (int later = token + 1 + threadIdx.x / kLanes; later < kPageTokens; later += kHeadsAtOnce) {
      cached.eight(later, Head::col(0)) = {};
      cached.eight(later, Head::col(1)) = {};
      if (kFloat8 && Head::col(0) == 0) cached.scale(later) = {};
    }
  }
}

}  // namespace

#define WL_STORE_KV(name, T, dim, float8)                                                 \
  extern "C" __global__ __launch_bounds__(kStoreKvThreads, 5) void store_kv_##name##_##T( \
      const __grid_constant__ StoreKvParams params) {                                     \
    store_kv<T, dim, float8>(params);                                                     \
  }
WARPLOOM_ATTENTION_FORMS(WL_STORE_KV)

}  // namespace warploom::cuda
