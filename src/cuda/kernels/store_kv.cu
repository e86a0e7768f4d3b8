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
  const int first_value = p.query_heads + p.cache.kv_heads;
  const int heads = first_value + p.cache.kv_heads;
  char* page = p.cache.base + row.page * p.cache.page_stride;
  T* qkv = static_cast<T*>(p.qkv) + static_cast<int64_t>(blockIdx.x) * p.qkv_stride;
  wait_for_previous_kernel();

  Vector cos{}, sin{};
  if (p.angles != nullptr) {
    cos = Vector::load(p.angles + blockIdx.x * p.angles_stride + col);
    sin = Vector::load(p.angles + blockIdx.x * p.angles_stride + kDim / 2 + col);
  }

  // Whole warps stay in the loop, for the reduction.
  for (int head = threadIdx.x / kLanes; head < round_up(heads, 32 / kLanes);
       head += kStoreKvThreads / kLanes) {
    T* own = qkv + head * kDim + col;
    Vector low{}, high{};
    if (head < heads) {
      low = Vector::load(own);
      high = Vector::load(own + kDim / 2);
    }
    const float squares = reduce_lanes<kLanes>(low.sum_of_squares() + high.sum_of_squares(), Sum{});
    if (head >= heads) continue;

    const HeadNorm& norm = head < p.query_heads ? p.query_norm : p.key_norm;
    if (head < first_value && norm.weight != nullptr) {
      const float inverse = rsqrtf(squares / kDim + norm.epsilon);
      const Vector low_weight = Vector::load(norm.weight + col);
      const Vector high_weight = Vector::load(norm.weight + kDim / 2 + col);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        low.at[i] *= inverse * low_weight.at[i];
        high.at[i] *= inverse * high_weight.at[i];
      }
    }
    if (head < first_value && p.angles != nullptr) {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const float first = low.at[i];
        low.at[i] = fmaf(first, cos.at[i], -high.at[i] * sin.at[i]);
        high.at[i] = fmaf(high.at[i], cos.at[i], first * sin.at[i]);
      }
    }

    if (head < p.query_heads) {
      low.store(own);
      high.store(own + kDim / 2);
    } else {
      char* cached = page + (head - p.query_heads) * kHeadBytes;
      low.store(reinterpret_cast<T*>(cached + cache_offset(token, col)));
      high.store(reinterpret_cast<T*>(cached + cache_offset(token, kDim / 2 + col)));
    }
  }

  if (row.clears_tail == 0) return;
  char* values = page + p.cache.kv_heads * kHeadBytes;
  for (int at = 16 * threadIdx.x; at < p.cache.kv_heads * kHeadBytes; at += 16 * kStoreKvThreads) {
    if (at % kCacheBlockBytes / 128 > token) *reinterpret_cast<uint4*>(values + at) = {};
  }
}

}  // namespace

#define WL_STORE_KV(T, dim)                                                              \
  extern "C" __global__ __launch_bounds__(kStoreKvThreads, 2) void store_kv_##dim##_##T( \
      const __grid_constant__ StoreKvParams params) {                                    \
    store_kv<T, dim>(params);                                                            \
  }
WL_STORE_KV(float16, 64)
WL_STORE_KV(float16, 128)
WL_STORE_KV(bfloat16, 64)
WL_STORE_KV(bfloat16, 128)

}  // namespace warploom::cuda
