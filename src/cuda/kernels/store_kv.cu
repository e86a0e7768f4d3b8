#include "cuda/kernels/attention.h"
#include "cuda/kernels/values.cuh"

namespace warploom::cuda {
namespace {

// Where 8 values from `col` of one token lie within a head of a page.
__device__ int cache_offset(int token, int col) {
  return col / 64 * kCacheBlockBytes + token * 128 + ((col % 64 / 8) ^ (token % 8)) * 16;
}

// A thread holds 8 values from each half of a head, so both members of its rotary pairs.
template <typename T, int kDim>
__device__ void store_kv(const StoreKvParams& p) {
  constexpr int kLanes = kDim / 16;
  constexpr int kHeadBytes = kDim / 64 * kCacheBlockBytes;
  let_next_kernel_start();
  if (blockIdx.x >= p.step->row_count) return;
  const DeviceRow row = p.step->rows[blockIdx.x];
  const int token = row.position % kPageTokens;
  const int col = threadIdx.x % kLanes * 8;
  const int heads = 2 * p.cache.kv_heads;
  const HeadTransform& keys = p.keys;
  char* page = p.cache.base + row.page * p.cache.page_stride;
  const T* kv =
      static_cast<const T*>(p.qkv) + int64_t{blockIdx.x} * p.qkv_stride + p.query_heads * kDim;
  wait_for_previous_kernel();

  Vector cos{}, sin{};
  if (keys.angles != nullptr) {
    cos = Vector::load(keys.angles + blockIdx.x * keys.angles_stride + col);
    sin = Vector::load(keys.angles + blockIdx.x * keys.angles_stride + kDim / 2 + col);
  }

  // Whole warps stay in the loop, for the reduction.
  for (int head = threadIdx.x / kLanes; head < round_up(heads, 32 / kLanes);
       head += kStoreKvThreads / kLanes) {
    const T* own = kv + head * kDim + col;
    Vector low{}, high{};
    if (head < heads) {
      low = Vector::load(own);
      high = Vector::load(own + kDim / 2);
    }
    const float squares = reduce_lanes<kLanes>(low.sum_of_squares() + high.sum_of_squares(), Sum{});
    if (head >= heads) continue;

    if (head < p.cache.kv_heads && keys.norm_weight != nullptr) {
      const float inverse = rsqrtf(squares / kDim + keys.epsilon);
      const Vector low_weight = Vector::load(keys.norm_weight + col);
      const Vector high_weight = Vector::load(keys.norm_weight + kDim / 2 + col);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        low.at[i] *= inverse * low_weight.at[i];
        high.at[i] *= inverse * high_weight.at[i];
      }
    }
    if (head < p.cache.kv_heads && keys.angles != nullptr) {
#pragma unroll
      for (int i = 0; i < 8; ++i) rotate(low.at[i], high.at[i], cos.at[i], sin.at[i]);
    }

    char* cached = page + head * kHeadBytes;
    low.store(reinterpret_cast<T*>(cached + cache_offset(token, col)));
    high.store(reinterpret_cast<T*>(cached + cache_offset(token, kDim / 2 + col)));
  }

  if (row.clears_tail == 0) return;
  char* values = page + p.cache.kv_heads * kHeadBytes;
  for (int at = 16 * threadIdx.x; at < p.cache.kv_heads * kHeadBytes; at += 16 * kStoreKvThreads) {
    if (at % kCacheBlockBytes / 128 > token) *reinterpret_cast<uint4*>(values + at) = {};
  }
}

}  // namespace

#define WL_STORE_KV(T, dim)                                                              \
  extern "C" __global__ __launch_bounds__(kStoreKvThreads, 6) void store_kv_##dim##_##T( \
      const __grid_constant__ StoreKvParams params) {                                    \
    store_kv<T, dim>(params);                                                            \
  }
WL_STORE_KV(float16, 64)
WL_STORE_KV(float16, 128)
WL_STORE_KV(bfloat16, 64)
WL_STORE_KV(bfloat16, 128)

}  // namespace warploom::cuda
