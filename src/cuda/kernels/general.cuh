// What the kernels of general.h share.
#pragma once

#include "cuda/kernels/attention_work.cuh"
#include "cuda/kernels/cache.cuh"
#include "cuda/kernels/general.h"
#include "cuda/kernels/softmax.cuh"

namespace warploom::cuda {

// A block is 64 tokens or query rows of 128 bytes each, swizzled.
using BlockLayout = CacheLayout<128, false>;
inline constexpr int kSwizzledBytes = BlockLayout::kBlockBytes;

// Of the queries, the weights, and K and V in shared memory.
template <typename T, bool kFloat8>
using OperandOf = std::conditional_t<kFloat8, float16, T>;

// The key heads begin where one more query head would.
template <typename T>
__device__ T* query_at(const GeneralParams& p, int row, int head) {
  return static_cast<T*>(const_cast<void*>(p.qkv)) + int64_t{row} * p.qkv_stride +
         head * p.query_stride;
}

template <typename T>
__device__ T* output_at(const GeneralParams& p, int row, int head) {
  return static_cast<T*>(p.out) + int64_t{row} * p.out_stride + head * p.head_dim;
}

__device__ inline float sigmoid_of(float gate) {
  return fast_inverse(1 + fast_exp2(-gate * kLog2E));
}

// A way is a KV head.
struct PagesWork {
  AttentionItem item;
  int kv_head;
  int first_page;  // Of the sequence's.
  int end_page;

  __device__ int last_position() const { return item.first_position + item.rows - 1; }
};

// Prefill's items, then decode's. Every role of a block goes through the same works.
//
// Items are planned without a window. Where one hides most of decode's, the few that remain would
// fall to few blocks. Each row is then taken once for each segment that its window can reach.
template <int kWidth, typename Visit>
__device__ void for_each_work(const GeneralParams& p, Visit visit) {
  constexpr int kPages = GeneralTiling{kWidth}.segment_pages();
  const int reach = (p.window - 1) / (kPages * kPageTokens) + 2;
  const unsigned ways = p.cache.kv_heads;
#pragma unroll 1
  for (int kind = p.decodes_alone ? 1 : 0; kind < 2; ++kind) {
    const DeviceStep& step = *p.step;
    const bool by_rows = kind == 1 && int64_t{step.split.count} * reach < step.decode.count;
    const AttentionItems list = kind == 0 ? step.prefill : by_rows ? step.split : step.decode;
    __builtin_assume(__isGlobal(list.items));
    const unsigned count = list.count * ways * (by_rows ? reach : 1);
#pragma unroll 1
    for (int round = 0; WorkList::index(round) < count; ++round) {
      const unsigned index = WorkList::index(round);
      const int lap = index / ways / list.count;
      PagesWork work{list.items[index / ways - lap * list.count], static_cast<int>(index % ways)};
      work.first_page = max(0, work.item.first_position + 1 - p.window) / kPageTokens;
      work.end_page = work.last_position() / kPageTokens + 1;
      if (work.item.segment != kAllSegments) {
        if (by_rows) work.item.segment = work.first_page / kPages + lap;
        work.first_page = max(work.first_page, work.item.segment * kPages);
        work.end_page = min(work.end_page, (work.item.segment + 1) * kPages);
      } else if (lap > 0) {
        continue;
      }
      if (work.first_page < work.end_page) visit(work);
    }
  }
}

// Ends one half of a warp's rows, whose values are the head's columns from `first_col`.
template <typename T, int kWidth, typename Rows>
__device__ void store_half(const GeneralParams& p, const AttentionItem& item, int token, int head,
                           int first_col, const Rows& rows, int half) {
  const auto col_of = [&](int vector) { return first_col + 32 * vector + threadIdx.x % 4 * 8; };
  const Softmax total = rows.softmax[half].total();
  if (item.segment != kAllSegments) {
    float* part = p.parts + (item.part() * p.query_heads() + head) * part_floats(kWidth);
#pragma unroll
    for (int v = 0; v < Rows::kVectors; ++v) rows.vector_of(half, v).store(part + col_of(v));
    if (col_of(0) == 0) *reinterpret_cast<float2*>(part + kWidth) = {total.peak, total.sum};
    return;
  }
  const int row = item.first_row + token;
  const float inverse = normalizer(total, p.sink_of(head), p.scale_log2);
  uint4 gates[Rows::kVectors] = {};  // All load before the first store.
#pragma unroll
  for (int v = 0; v < Rows::kVectors; ++v) {
    if (!p.gated() || col_of(v) >= p.head_dim) continue;
    gates[v] = *reinterpret_cast<const uint4*>(query_at<T>(p, row, head) + p.head_dim + col_of(v));
  }
#pragma unroll
  for (int v = 0; v < Rows::kVectors; ++v) {
    Vector out = rows.vector_of(half, v);
#pragma unroll
    for (float& element : out.at) element *= inverse;
    if (p.gated()) {
      const Vector gate = Vector::unpacked<T>(gates[v]);
#pragma unroll
      for (int i = 0; i < 8; ++i) out.at[i] *= sigmoid_of(gate.at[i]);
    }
    if (col_of(v) < p.head_dim) out.store(output_at<T>(p, row, head) + col_of(v));
  }
}

}  // namespace warploom::cuda
