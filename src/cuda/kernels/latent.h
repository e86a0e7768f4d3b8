// Causal latent attention, in two forms. A row's role chooses its form, and never the batch.
//
//   cache  [pages * kPageTokens, kLatentWidth] for each layer, 16-bit: latent, then rotary key
//
// Work:   `store_latents` writes every row to the cache, and rotates its queries in place.
//         Absorbed, for generated rows: a product turns each plain query into one over latents,
//         `latent_decode` attends to the cache as it is, and a product turns the weighted latents
//         into values. `merge_latent_parts` ends the rows that were split by segment.
//         Expanded, for a prompt's rows: `gather_context` copies their sequences' pages, products
//         make keys and values of those, and `latent_prefill` attends to them. That takes under a
//         third of the operations for each pair of tokens.
// Order:  as in attention.h, but a tile of the absorbed form is one page, the length of its
//         segments depends on the number of heads, and the expanded form has one segment.
// Graphs: the items and pages come from device memory.
// Hazard: a last page holds stale bytes, and 0 * NaN is NaN. So both forms clear their copy of it.
// Floor:  live cache bytes / memory bandwidth with few heads, operations / tensor rate with many.
// Needs:  the sizes below.
#pragma once

#include <cuda.h>

#include <cstdint>

#include "cuda/kernels/attention.h"

namespace warploom::cuda {

inline constexpr int kLatentRank = 512;
inline constexpr int kLatentRotary = 64;
inline constexpr int kLatentWidth = kLatentRank + kLatentRotary;
inline constexpr int kPlainDim = 128;  // Of a key's plain part, and of a value.
inline constexpr int kExpandedDim = kPlainDim + kLatentRotary;

// 16-bit values for each row and head.
struct HeadRows {
  void* data;
  int32_t row_stride;
  int32_t head_stride;
};

inline constexpr int kStoreLatentsThreads = 128;  // A block for each row.

struct StoreLatentsParams {
  const DeviceStep* step;
  const void* latents;
  int32_t latents_stride;
  int32_t heads;
  HeadRows rotary_queries;
  HeadTransform transform;  // The latent's norm, and the angles.
  void* cache;
};

inline constexpr int kGatherContextThreads = 256;

struct GatherContextParams {
  const DeviceStep* step;
  const void* cache;
  void* context;  // [DeviceStep::context_rows, kLatentWidth]
};

// An item's query rows are its tokens times its heads.
inline constexpr int kLatentQueryTile = 64;
inline constexpr int kLatentDecodeThreads = 512;
inline constexpr int kLatentPageBytes = 2 * kPageTokens * kLatentWidth;
inline constexpr int kLatentDecodeSharedBytes = 216 * 1024;

// In tiles of kKeyTile. Ending a segment takes time for each head, while reading a page does not.
constexpr int latent_segment_tiles(int heads) { return heads < kLatentQueryTile ? 8 : 16; }

// How many blocks take each item.
constexpr int latent_ways(int heads) { return ceil_div(heads, kLatentQueryTile); }

inline constexpr unsigned kPerHeadUnit = 1 << 16;

struct LatentDecodeParams {
  // Of the cache, as [chunk, token, byte]. A box is half of a page's latents, or its rotary keys.
  CUtensorMap latents;
  CUtensorMap rotary_keys;
  HeadRows cache;  // The portable kernel reads this instead.
  const DeviceStep* step;
  HeadRows latent_queries;
  HeadRows rotary_queries;
  HeadRows out;    // Of kLatentRank. It may be `latent_queries`.
  float* parts;    // [part, heads, part_floats(kLatentRank)]
  float* running;  // [blocks, kLatentQueryTile * kLatentRank]: the segments that have been merged.
  int32_t* taken;  // Of DeviceStep::pooled. Zero, if there are any, and again after the merge.
  int32_t heads;
  int32_t sharers;    // The size of a cluster: 2 if the ways are even, or else 1.
  uint32_t per_head;  // ceil(kPerHeadUnit / heads), as a division takes too many registers.
  float scale_log2;   // As in AttentionParams.
  float slack;
};

inline constexpr int kMergeLatentThreads = kLatentRank / 4;

inline constexpr int kLatentPrefillThreads = 384;
// Queries, and two stages each of keys and values.
inline constexpr int kLatentPrefillSharedBytes =
    2 * (kQueryTile * kExpandedDim + 2 * kKeyTile * (kExpandedDim + kPlainDim));

// For some of the heads. The portable kernel's operands are HeadRows. Hopper's are maps of [chunk,
// row, byte], in which a box is kQueryTile rows of a head's queries, or one chunk of one page.
template <typename Operand>
struct ExpandedParams {
  Operand queries;
  Operand plain_keys;  // The rows of these three are those of the context.
  Operand rotary_keys;
  Operand values;
  const DeviceStep* step;
  HeadRows out;
  int32_t heads;
  float scale_log2;
  float slack;
};

using LatentPrefillParams = ExpandedParams<CUtensorMap>;

}  // namespace warploom::cuda
