// Causal attention over the paged cache. A sequence with one row in the step goes to `decode`, and
// any other to `prefill`. Both take the same sums in the same order, so a row has the same bits in
// either.
//
//   qkv    [rows, query_heads + 2 * kv_heads, head_dim]  16-bit
//   out    [rows, query_heads, head_dim]                 16-bit, or FP8 if head_dim is 128
//   cache  for each layer, page, K or V, and head: as in cache.cuh. With layers outermost, a kernel
//          touches few enough of the GPU's own pages that their addresses stay in the TLB.
//
// Work:   store_kv writes every row's k and v, then decode and prefill follow. Decode also stores
//         its own rows, so most steps without prefill launch nothing else.
// Order:  tiles and segments start at multiples of their size, counted from position 0. The
//         softmax restarts in each segment, and segments merge left to right in fp32. A tile or
//         segment that a row cannot see changes none of its bits. Every product is a chain of steps
//         of 16 values, to which mma and wgmma give the same bits. An FP8 cache is first widened to
//         FP16 times its scales.
// Graphs: the items come from device memory.
// Hazard: a last page holds stale bytes, and 0 * NaN is NaN. So store_kv clears the rest of V for
//         prefill, and decode clears it in shared memory.
// Floor:  live KV bytes / memory bandwidth, or operations / tensor rate.
// Needs:  head_dim 64 or 128; at most 64 query heads in a group.
#pragma once

#include <algorithm>
#include <cstdint>

#include "cuda/kernels/codes.h"
#include "cuda/kernels/device_step.h"

namespace warploom::cuda {

// X(name, dtype, head_dim, whether the cache is in FP8)
// clang-format off
#define WARPLOOM_ATTENTION_FORMS(X)                                   \
  X(64, float16, 64, false)    X(64_fp8, float16, 64, true)           \
  X(64, bfloat16, 64, false)   X(64_fp8, bfloat16, 64, true)          \
  X(128, float16, 128, false)  X(128_fp8, float16, 128, true)         \
  X(128, bfloat16, 128, false) X(128_fp8, bfloat16, 128, true)
// clang-format on

inline constexpr int kKeyTile = 2 * kPageTokens;
inline constexpr int kSegmentTiles = 8;
inline constexpr int kSegmentTokens = kSegmentTiles * kKeyTile;
inline constexpr int kMaxGroup = 64;
// A softmax keeps its peak until a weight would pass 2^8, which FP16 still holds. Most tiles then
// need neither their largest score nor to rescale the values before them.
inline constexpr float kSlackLog2 = 8;

// One layer of the cache. Within a page, all K heads come first, then all V heads.
struct CacheView {
  char* base;
  int32_t kv_heads;
};

// What happens to a query or key head before it is used: an RMS norm, then RoPE.
struct HeadTransform {
  const float* norm_weight;  // [head_dim], or null.
  float epsilon;
  const float* angles;  // [rows, cos | sin], or null.
  int32_t angles_stride;
};

struct AttentionParams {
  const DeviceStep* step;
  const void* qkv;
  void* out;
  DeviceCodes codes;  // If there are any, they are written instead of `out`.
  int32_t qkv_stride;
  int32_t out_stride;
  int32_t group;     // Query heads for each KV head.
  int32_t window;    // Never 0: INT32_MAX stands for none.
  float scale_log2;  // The scores' scale times log2(e).
  float slack;       // kSlackLog2 / scale_log2
  HeadTransform queries;
  HeadTransform keys;
  CacheView cache;
  const float* sinks;  // As in Attention.

  constexpr const float* sink_of(int head) const {
    return sinks != nullptr ? sinks + head : nullptr;
  }
};

inline constexpr int kStoreKvThreads = 128;  // A block for each row.

inline constexpr int kQueryTile = 128;
inline constexpr int kPrefillThreads = 384;
inline constexpr int kPrefillStages = 5;

// The ring, and each query row's merged segments in fp32.
constexpr int prefill_shared_bytes(int head_dim) {
  return kPrefillStages * kKeyTile * head_dim * 2 + kQueryTile * head_dim * 4;
}

inline constexpr int kDecodeHeads = 8;  // Of one group, that a block takes at once.
inline constexpr int kDecodeThreads = 224;
inline constexpr int kDecodeBlocks = 2;  // On a multiprocessor, to hide each other's latency.

// A stage is two pages of one head. A deeper ring only crowds the memory system.
constexpr int decode_stages(int head_bytes) { return std::max(33 * 1024 / head_bytes, 3); }

// One query head's result over one segment: the weighted values, the peak and the sum of
// weights, padded to 16 bytes.
constexpr int part_floats(int head_dim) { return head_dim + 4; }

struct DecodeParams : AttentionParams {
  float* parts;         // [part, query_heads, part_floats]
  int32_t* arrivals;    // [part, query_heads]; zero between launches.
  bool after_store_kv;  // If not, the cache may be read before the kernel ahead has finished.
};

}  // namespace warploom::cuda
