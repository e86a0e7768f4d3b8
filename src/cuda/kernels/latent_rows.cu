// The kernels of latent.h that use no tensor cores.
#include "cuda/kernels/latent.cuh"

namespace warploom::cuda {
namespace {

// Eight values from `col` of a rotary part, which are four pairs.
__device__ Vector rotated(Vector values, const float* angles, int col) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float cos = angles[col / 2 + i], sin = angles[(kLatentRotary + col) / 2 + i];
    const float even = values.at[2 * i], odd = values.at[2 * i + 1];
    values.at[2 * i] = fmaf(even, cos, -odd * sin);
    values.at[2 * i + 1] = fmaf(odd, cos, even * sin);
  }
  return values;
}

template <typename T>
__device__ void store_latents(const StoreLatentsParams& p) {
  let_next_kernel_start();
  if (blockIdx.x >= p.step->row_count) return end_without_work();
  const DeviceRow row = p.step->rows[blockIdx.x];
  const int col = 8 * threadIdx.x;
  const bool in_latent = col < kLatentRank;
  const Vector weights = in_latent ? Vector::load(p.transform.norm_weight + col) : Vector{};
  wait_for_previous_kernel();

  const float* angles = p.transform.angles + blockIdx.x * p.transform.angles_stride;
  const T* in = static_cast<const T*>(p.latents) + int64_t{blockIdx.x} * p.latents_stride;
  Vector values = col < kLatentWidth ? Vector::load(in + col) : Vector{};
  for (int at = col; at < p.heads * kLatentRotary; at += 8 * kStoreLatentsThreads) {
    T* query = head_at<T>(p.rotary_queries, blockIdx.x, at / kLatentRotary) + at % kLatentRotary;
    rotated(Vector::load(query), angles, col % kLatentRotary).store(query);
  }

  const float squares = reduce_block(in_latent ? values.sum_of_squares() : 0, Sum{});
  if (col >= kLatentWidth) return;
  if (in_latent) {
    const float inverse = rsqrtf(squares / kLatentRank + p.transform.epsilon);
#pragma unroll
    for (int i = 0; i < 8; ++i) values.at[i] *= inverse * weights.at[i];
  } else {
    values = rotated(values, angles, col % kLatentRotary);
  }
  const int64_t token = int64_t{row.page} * kPageTokens + row.position % kPageTokens;
  values.store(static_cast<T*>(p.cache) + token * kLatentWidth + col);
}

// A block takes one head of one row at a time.
template <typename T>
__device__ void merge_latent_parts(const LatentDecodeParams& p) {
  let_next_kernel_start();
  const auto [items, count] = p.step->split;
  if (blockIdx.x < count * p.heads || blockIdx.x == 0) wait_for_previous_kernel();
  if (blockIdx.x == 0 && threadIdx.x == 0) *p.taken = 0;
  for (int index = blockIdx.x; index < count * p.heads; index += gridDim.x) {
    const AttentionItem item = items[index / p.heads];
    const int head = index % p.heads;
    const int segments = item.first_position / (kKeyTile * latent_segment_tiles(p.heads)) + 1;
    const float4 out =
        merge_parts<kLatentRank>(latent_part(p, item.part(), head), p.heads, 4 * threadIdx.x,
                                 1 + segments - item.segments, p.scale_log2, nullptr);
    *reinterpret_cast<uint2*>(head_at<T>(p.out, item.first_row, head) + 4 * threadIdx.x) = {
        pack<T>(out.x, out.y), pack<T>(out.z, out.w)};
  }
}

}  // namespace

extern "C" __global__ __launch_bounds__(kGatherContextThreads) void gather_context(
    const GatherContextParams p) {
  constexpr int kTokenWords = kLatentWidth / 8;
  constexpr int kPageWords = kPageTokens * kTokenWords;
  let_next_kernel_start();
  const int pages = p.step->context_rows / kPageTokens;
  if (blockIdx.x < pages || blockIdx.x == 0) wait_for_previous_kernel();
  for (int64_t index = blockIdx.x; index < pages; index += gridDim.x) {
    const auto [page, tokens] = p.step->context[index];
    const uint4* from = static_cast<const uint4*>(p.cache) + int64_t{page} * kPageWords;
    uint4 words[kPageWords / kGatherContextThreads];
#pragma unroll
    for (int i = 0; i < kPageWords / kGatherContextThreads; ++i) {
      const int at = i * kGatherContextThreads + threadIdx.x;
      words[i] = at < tokens * kTokenWords ? from[at] : uint4{};
    }
    uint4* to = static_cast<uint4*>(p.context) + index * kPageWords + threadIdx.x;
#pragma unroll
    for (int i = 0; i < kPageWords / kGatherContextThreads; ++i) {
      to[i * kGatherContextThreads] = words[i];
    }
  }
}

#define WL_LATENT_ROWS(T)                                                                      \
  extern "C" __global__ __launch_bounds__(kStoreLatentsThreads) void store_latents_##T(        \
      const __grid_constant__ StoreLatentsParams params) {                                     \
    store_latents<T>(params);                                                                  \
  }                                                                                            \
  extern "C" __global__ __launch_bounds__(kMergeLatentThreads, 4) void merge_latent_parts_##T( \
      const __grid_constant__ LatentDecodeParams params) {                                     \
    merge_latent_parts<T>(params);                                                             \
  }
WL_LATENT_ROWS(float16)
WL_LATENT_ROWS(bfloat16)

}  // namespace warploom::cuda
