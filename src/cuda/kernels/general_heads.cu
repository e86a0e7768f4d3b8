// What comes before and after `attend` of general.h.
#include "cuda/kernels/general.cuh"

namespace warploom::cuda {
namespace {

// One head in a warp. Of every 64 columns, lane l has the pair from 2l.
template <typename T, int kWidth>
class WarpHead {
 public:
  // Normalized and rotated, with zeros past head_dim.
  __device__ WarpHead(const GeneralParams& p, const T* head, const HeadTransform& transform,
                      int row) {
    const int half = transform.angles != nullptr ? p.rotated / 2 : 0;
    const auto other_col = [&](int i) { return col(i) < half ? col(i) + half : col(i) - half; };
    const auto load = [&](int col) {
      return unpack<T>(*reinterpret_cast<const uint32_t*>(head + col));
    };
    float2 others[kPairs];  // What RoPE pairs them with.
    float squares = 0;
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      pairs_[i] = col(i) < p.head_dim ? load(col(i)) : float2{};
      others[i] = col(i) < 2 * half ? load(other_col(i)) : float2{};
      squares = fmaf(pairs_[i].x, pairs_[i].x, fmaf(pairs_[i].y, pairs_[i].y, squares));
    }
    if (transform.norm_weight != nullptr) {
      const float inverse =
          rsqrtf(reduce_lanes<32>(squares, Sum{}) / p.head_dim + transform.epsilon);
      const auto normalize = [&](float2& pair, int col) {
        const float2 weights = *reinterpret_cast<const float2*>(transform.norm_weight + col);
        pair = {pair.x * (inverse * weights.x), pair.y * (inverse * weights.y)};
      };
#pragma unroll
      for (int i = 0; i < kPairs; ++i) {
        if (col(i) < p.head_dim) normalize(pairs_[i], col(i));
        if (col(i) < 2 * half) normalize(others[i], other_col(i));
      }
    }
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      if (col(i) >= 2 * half) continue;
      const float* angles =
          transform.angles + row * transform.angles_stride + min(col(i), other_col(i));
      const float2 cos = *reinterpret_cast<const float2*>(angles);
      const float2 sin = *reinterpret_cast<const float2*>(angles + half);
      const float sign = col(i) < half ? -1 : 1;
      pairs_[i] = {fmaf(pairs_[i].x, cos.x, sign * others[i].x * sin.x),
                   fmaf(pairs_[i].y, cos.y, sign * others[i].y * sin.y)};
    }
  }

  // In the cache's order of columns.
  template <typename Operand>
  __device__ void store_query(T* head, int head_dim) const {
    __syncwarp();  // Every lane has loaded what this overwrites.
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      if (col(i) >= head_dim) continue;
      reinterpret_cast<uint32_t*>(head)[32 * i + place()] = pack<Operand>(pairs_[i].x, pairs_[i].y);
    }
  }

  // `cached` is the head's K or V of a page.
  template <bool kFloat8>
  __device__ void store(char* cached, int token) const {
    const auto word = [&](int block) -> uint32_t& {
      return reinterpret_cast<uint32_t*>(cached + block * kSwizzledBytes +
                                         BlockLayout::offset(token, place() / 4))[place() % 4];
    };
    if constexpr (kFloat8) {
      float largest = 0;
#pragma unroll
      for (const float2 pair : pairs_)
        largest = fmaxf(largest, fmaxf(fabsf(pair.x), fabsf(pair.y)));
      const Float16 scale = cache_scale(reduce_lanes<32>(largest, Max{}));
      const Quantizer quantize(to_float(scale));
#pragma unroll
      for (int i = 0; i + 1 < kPairs; i += 2) {
        word(i / 2) = quantize(pairs_[i].x, pairs_[i].y, pairs_[i + 1].x, pairs_[i + 1].y);
      }
      if constexpr (kPairs == 1) {
        char* unit = cached + CacheLayout<kWidth, true>::offset(token, place() / 4 % 4);
        reinterpret_cast<uint16_t*>(unit)[place() % 4 * 2 + place() / 16] =
            quantize(pairs_[0].x, pairs_[0].y, 0, 0);
      }
      if (lane_index() == 0)
        reinterpret_cast<Float16*>(cached + kWidth * kPageTokens)[token] = scale;
    } else {
#pragma unroll
      for (int i = 0; i < kPairs; ++i) word(i) = pack<T>(pairs_[i].x, pairs_[i].y);
    }
  }

 private:
  static constexpr int kPairs = kWidth / 64;

  __device__ static int col(int pair) { return 64 * pair + 2 * lane_index(); }
  // Where the cache has the lane's pair, among 32.
  __device__ static int place() {
    return lane_index() / 16 * 16 + lane_index() % 4 * 4 + lane_index() % 16 / 4;
  }

  float2 pairs_[kPairs];
};

template <typename T, int kWidth, bool kFloat8>
__device__ void prepare_heads(const GeneralParams& p) {
  let_next_kernel_start();
  const int row = blockIdx.x / p.prepare_blocks();
  if (row >= p.step->row_count) return end_without_work();
  const DeviceRow place = p.step->rows[row];
  const int head = blockIdx.x % p.prepare_blocks() * (kPrepareThreads / 32) + warp_index();
  const int cached = head - p.query_heads();  // Counts the K heads, then the V heads.
  wait_for_previous_kernel();

  if (cached < 0) {
    T* query = query_at<T>(p, row, head);
    WarpHead<T, kWidth>(p, query, p.queries, row)
        .template store_query<OperandOf<T, kFloat8>>(query, p.head_dim);
  } else if (cached < p.stored_heads && place.page != kNoPage) {
    const T* values = query_at<T>(p, row, p.query_heads()) + cached * p.head_dim;
    WarpHead<T, kWidth>(p, values, cached < p.cache.kv_heads ? p.keys : p.values, row)
        .template store<kFloat8>(cached_head<kWidth, kFloat8>(p.cache, place.page, cached),
                                 place.position % kPageTokens);
  }
}

// A thread takes four columns at a time.
template <typename T, int kWidth>
__device__ void merge_heads(const GeneralParams& p) {
  constexpr int kTokens = GeneralTiling{kWidth}.segment_pages() * kPageTokens;
  let_next_kernel_start();
  const AttentionItems split = p.step->split;
  const int heads = p.query_heads();
  const int count = split.count * heads * (kWidth / 4);
  if (blockIdx.x * kMergeHeadsThreads >= count) return end_without_work();
  wait_for_previous_kernel();
  const float* parts = p.parts;
  asm volatile("" : "+l"(parts)::"memory");  // Keeps its loads behind the wait.

#pragma unroll 1
  for (int index = blockIdx.x * kMergeHeadsThreads + threadIdx.x; index < count;
       index += gridDim.x * kMergeHeadsThreads) {
    const int col = index % (kWidth / 4) * 4;
    const int head = index / (kWidth / 4) % heads;
    const AttentionItem item = split.items[index / (kWidth / 4) / heads];
    if (item.segment == kAllSegments || col >= p.head_dim) continue;
    const int first = max(0, item.first_position + 1 - p.window) / kTokens;
    float4 out = merge_parts<kWidth>(
        parts + ((item.first_part + first) * heads + head) * part_floats(kWidth), heads, col,
        item.first_position / kTokens + 1 - first, p.scale_log2, p.sink_of(head));
    if (p.gated()) {
      const uint2 gates =
          *reinterpret_cast<const uint2*>(query_at<T>(p, item.first_row, head) + p.head_dim + col);
      const float2 low = unpack<T>(gates.x), high = unpack<T>(gates.y);
      out = {out.x * sigmoid_of(low.x), out.y * sigmoid_of(low.y), out.z * sigmoid_of(high.x),
             out.w * sigmoid_of(high.y)};
    }
    *reinterpret_cast<uint2*>(output_at<T>(p, item.first_row, head) + col) = {
        pack<T>(out.x, out.y), pack<T>(out.z, out.w)};
  }
}

}  // namespace

#define WL_GENERAL_HEADS(T, name, width, float8)                                                \
  extern "C" __global__ __launch_bounds__(kPrepareThreads) void prepare_heads_##name##_##T(     \
      const __grid_constant__ GeneralParams params) {                                           \
    prepare_heads<T, width, float8>(params);                                                    \
  }                                                                                             \
  extern "C" __global__ __launch_bounds__(kMergeHeadsThreads, 4) void merge_heads_##name##_##T( \
      const __grid_constant__ GeneralParams params) {                                           \
    merge_heads<T, width>(params);                                                              \
  }
WARPLOOM_GENERAL_FORMS(WL_GENERAL_HEADS)
#ifndef WARPLOOM_HOPPER
WARPLOOM_NARROW_FORMS(WL_GENERAL_HEADS)
#endif

}  // namespace warploom::cuda
