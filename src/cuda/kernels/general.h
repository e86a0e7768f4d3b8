// The general form of attention.h: any Attention, over heads that the cache pads to a width of 64,
// 128, 256 or 512. One kernel takes prefill and decode alike, so a row has the same bits in either.
//
//   qkv    [rows, query heads (each perhaps with its gates) + 2 * kv_heads, head_dim]  16-bit
//   out    [rows, query_heads, head_dim]                                               16-bit
//   cache  as in cache.cuh, with zeros past head_dim. In FP8, each 128 columns are laid out as a
//          head of 128, and the scales follow the last.
//
// Work:   prepare_heads stores k and v, and turns q into an operand where it lies. attend takes all
//         items, and merge_heads ends the rows that were taken by segment.
// Order:  as in attention.h, but a tile is one page.
// Graphs: the items come from device memory. DeviceStep::split has the first of each of decode's
//         rows, even of a whole one.
// Hazard: a last page holds stale bytes, so attend clears the rest of V in shared memory.
// Floor:  live KV bytes / memory bandwidth, or operations / tensor rate.
// Needs:  head_dim a multiple of 32; a multiple of 4 angles; at most 64 query heads in a
//         group.
#pragma once

#include "cuda/kernels/attention.h"

namespace warploom::cuda {

// X(dtype, name, width, whether the cache is in FP8), for each dtype that the tensor cores take.
#define WARPLOOM_FORMS_OF(X, width) \
  WARPLOOM_TENSOR_DTYPES(X, width, width, false) WARPLOOM_TENSOR_DTYPES(X, width##_fp8, width, true)
#define WARPLOOM_GENERAL_FORMS(X) \
  WARPLOOM_FORMS_OF(X, 128) WARPLOOM_FORMS_OF(X, 256) WARPLOOM_FORMS_OF(X, 512)
// Only the portable kernels need these, as they have no other form.
#define WARPLOOM_NARROW_FORMS(X) WARPLOOM_FORMS_OF(X, 64)

inline constexpr int kPrepareThreads = 256;  // A warp for each head of a row.
inline constexpr int kMergeHeadsThreads = 128;
inline constexpr int kAttendThreads = 384;
inline constexpr int kAttendConsumers = 256;

// How attend cuts up heads of one width. Up to 128, its items are those of attention.h.
struct GeneralTiling {
  int width;

  // Of a stage, and of one warpgroup's results.
  constexpr int cols() const { return std::min(width, 256); }
  constexpr int pieces() const { return width / cols(); }
  constexpr int query_rows() const { return kQueryTile / pieces(); }
  // Wide heads are few, so only short segments spread one row over the GPU.
  constexpr int segment_tiles() const { return width > 128 ? 2 : kSegmentTiles; }
  constexpr int segment_pages() const { return segment_tiles() * kKeyTile / kPageTokens; }

  constexpr int stages() const { return width > 128 ? 5 : 8; }
  constexpr int stage_bytes() const { return 2 * kPageTokens * cols(); }
  constexpr int query_bytes() const { return 2 * query_rows() * width; }
  // A block's merged segments in fp32. Wide heads leave them no room in shared memory.
  constexpr int merged_bytes() const { return 4 * query_rows() * width; }
  constexpr bool shares_merged() const { return width <= 128; }
  constexpr int shared_bytes() const {
    return stages() * stage_bytes() + query_bytes() + (shares_merged() ? merged_bytes() : 0);
  }
};

// With a cap, `scale_log2` and `slack` are for tanh of the scores. No codes are written.
struct GeneralParams : AttentionParams {
  HeadTransform values;
  int32_t head_dim;
  int32_t rotated;       // The first columns of q and k.
  int32_t query_stride;  // Between heads. Gates take what is beyond head_dim.
  int32_t stored_heads;  // K and V together, or 0.
  float cap_log2;        // 2 * log2(e) * scale / cap, or 0.
  bool decodes_alone;    // Then this step writes no page that a row reads, but the row's last.
  float* parts;          // As in DecodeParams.
  float* merged;         // merged_bytes for each block.

  constexpr int query_heads() const { return group * cache.kv_heads; }
  constexpr bool gated() const { return query_stride > head_dim; }
  constexpr int prepare_blocks() const {  // For each row.
    return ceil_div(query_heads() + stored_heads, kPrepareThreads / 32);
  }
};

}  // namespace warploom::cuda
