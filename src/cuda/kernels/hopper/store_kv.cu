#include "cuda/kernels/cache.cuh"

namespace warploom::cuda {
namespace {

template <typename T, int kDim, bool kFloat8>
__device__ void store_kv(const AttentionParams& p) {
  using Entry = CacheEntry<T, kDim, kFloat8>;
  let_next_kernel_start();
  if (blockIdx.x >= p.step->row_count) return end_without_work();
  const DeviceRow row = p.step->rows[blockIdx.x];
  const int token = row.position % kPageTokens;
  const int heads = 2 * p.cache.kv_heads;
  wait_for_previous_kernel();
  if (row.page == kNoPage) return;

  // Whole warps stay in the loop, for the shuffles.
  for (int head = threadIdx.x / Entry::kLanes; head < round_up(heads, 32 / Entry::kLanes);
       head += kStoreKvThreads / Entry::kLanes) {
    const Entry entry(p, blockIdx.x, min(head, heads - 1));
    if (head < heads) entry.store(cached_head<kDim, kFloat8>(p.cache, row.page, head), token);
  }

  if (row.clears_tail == 0) return;
  for (int head = p.cache.kv_heads; head < heads; ++head) {
    Entry::template clear_after<kStoreKvThreads>(
        cached_head<kDim, kFloat8>(p.cache, row.page, head), token);
  }
}

}  // namespace

#define WL_STORE_KV(name, T, dim, float8)                                                 \
  extern "C" __global__ __launch_bounds__(kStoreKvThreads, 6) void store_kv_##name##_##T( \
      const __grid_constant__ AttentionParams params) {                                   \
    store_kv<T, dim, float8>(params);                                                     \
  }
WARPLOOM_ATTENTION_FORMS(WL_STORE_KV)

}  // namespace warploom::cuda
