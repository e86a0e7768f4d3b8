// Causal attention over the paged cache: store_kv, then attend. One kernel serves prefill and
// decode, so they cannot disagree.
//
//   qkv    [rows, query_heads + 2 * kv_heads, head_dim]  16-bit
//   out    [rows, query_heads, head_dim]                 16-bit, or FP8 if head_dim is 128
//   cache  for each page, layer, K or V, and head: head_dim / 64 blocks of [64 tokens, 64 values],
//          stored with wgmma's 128-byte swizzle, so that a plain bulk copy loads them. In FP8
//          that image is folded in half: each 16 bytes hold the codes of the 8 values that belong
//          there, and of the 8 that belong half an image on. The tokens' FP16 scales follow.
//          In every 32 columns, pair 4a + b is stored as pair 4b + a. The pairs that wgmma gives
//          one thread are then neighbours in q and in the output.
//
// Work:   a persistent grid takes (item, KV head) pairs. A pair's 128 query rows are its tokens
//         times the heads of the group. One thread copies tiles of 128 keys through a ring. Two
//         warpgroups take turns at the tensor cores, so one's softmax overlaps the other's
//         products. A pair of up to 64 rows goes to one warpgroup, while the other prepares the
//         next pair. Three more warps unfold an FP8 tile where it lands, into FP16 times its
//         scales, so the products and sums are those of a 16-bit cache.
// Order:  tiles and segments start at multiples of their size, counted from position 0. The
//         softmax restarts in each segment, and segments merge left to right in fp32: in one block
//         or, when there is too little work to fill the GPU, from several. A tile or segment that a
//         row cannot see changes none of its bits.
// Graphs: the items come from device memory.
// Hazard: a last page holds stale bytes, and 0 * NaN is NaN, so store_kv clears the rest of V
//         when a page is begun. A tile that lacks one of its pages loads the other twice.
// Floor:  live KV bytes / memory bandwidth, or operations / tensor rate.
// Needs:  sm_90a; head_dim 64 or 128; at most 64 query heads in a group.
#pragma once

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
inline constexpr int kSegmentTiles = 4;
inline constexpr int kSegmentTokens = kSegmentTiles * kKeyTile;
inline constexpr int kQueryTile = 128;
inline constexpr int kMaxGroup = 64;
inline constexpr int kAttentionThreads = 384;
inline constexpr int kAttentionStages = 5;
inline constexpr int kCacheBlockBytes = kPageTokens * 128;
inline constexpr int kPageScaleBytes = kPageTokens * 2;

// Of one head's K or V in one page.
constexpr int cached_head_bytes(int head_dim, bool float8) {
  return float8 ? kPageTokens * head_dim + kPageScaleBytes : kPageTokens * head_dim * 2;
}

// The ring, and each query row's merged segments in fp32.
constexpr int attention_shared_bytes(int head_dim) {
  return kAttentionStages * kKeyTile * head_dim * 2 + kQueryTile * head_dim * 4;
}

// One query head's result over one segment: the weighted values, the largest score and the sum of
// weights, padded to 16 bytes.
constexpr int part_floats(int head_dim) { return head_dim + 4; }

// One layer of the cache. Within a page, all K heads come first, then all V heads.
struct CacheView {
  char* base;
  int64_t page_stride;  // Bytes.
  int32_t kv_heads;
};

// What happens to a query or key head before it is used: an RMS norm, then RoPE.
struct HeadTransform {
  const float* norm_weight;  // [head_dim], or null.
  float epsilon;
  const float* angles;  // [rows, cos | sin], or null.
  int32_t angles_stride;
};

// A block for each row, which writes its k and v to the cache.
struct StoreKvParams {
  const DeviceStep* step;
  const void* qkv;
  int32_t qkv_stride;
  int32_t query_heads;
  HeadTransform keys;
  CacheView cache;
};

inline constexpr int kStoreKvThreads = 128;

struct AttendParams {
  const DeviceStep* step;
  const void* qkv;
  void* out;
  DeviceCodes codes;  // If there are any, they are written instead of `out`.
  float* parts;       // [part, query_heads, part_floats]
  int32_t* arrivals;  // [part, kv_heads]; zero between launches.
  int32_t qkv_stride;
  int32_t out_stride;
  int32_t group;     // Query heads for each KV head.
  int32_t window;    // Never 0: INT32_MAX stands for none.
  float scale_log2;  // The scores' scale times log2(e).
  HeadTransform queries;
  CacheView cache;
};

}  // namespace warploom::cuda
