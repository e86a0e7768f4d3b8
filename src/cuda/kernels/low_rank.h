// changes = (x down^T) up^T, with each row's own adapter. The product that follows adds them.
//
//   x        [rows, inputs]       16-bit, or FP8 as in codes.h
//   changes  [rows, weight_rows]  BF16 in the order of W's rows, but see `kChangeCols`
//
// Work:   a cluster takes up to 16 rows of one adapter. Its warps split the inputs, add their sums
//         through shared memory, and then split the outputs.
// Order:  each warp's chain, then warps and blocks in order; then one chain over the rank. Only the
//         layer's shape decides the split. The sums between the two products are rounded to 16
//         bits.
// Launch: the product starts as soon as x exists, runs beside this kernel, and waits for it only
//         before it finishes a tile. So an adapter costs little more than reading it.
// Floor:  the bytes of the step's adapters / memory bandwidth.
#pragma once

#include <vector_types.h>

#include <cstdint>

#include "base/math.h"
#include "cuda/kernels/codes.h"

namespace warploom::cuda {

inline constexpr int kGroupRows = 16;
inline constexpr int kRankTile = 16;
inline constexpr int kMaxAdaptedParts = 3;
inline constexpr int kLowRankBlocks = 8;  // Of a cluster.
inline constexpr int kLowRankWarps = 4;   // Of a block.
inline constexpr int kLowRankSlices = kLowRankBlocks * kLowRankWarps;
inline constexpr int kLowRankSharedBytes = 7 << 10;  // And kFragmentBytes for each of `down_tiles`.
inline constexpr int kLowRankStep = 32;              // Inputs.
// Among so many columns of `changes`, pair p of half h is the (2p + h)th, so that a thread of the
// product reads its four values at once.
inline constexpr int kChangeCols = 16;
// A row of `changes` is whole runs of so many such units, and ends in zeros. The widest tile reads
// by runs, and may write codes for what lies past the last weight row.
inline constexpr int kChangeRun = 4;
constexpr int change_units(int weight_rows) {
  return round_up(ceil_div(weight_rows, kChangeCols), kChangeRun);
}
// What a warp loads at once: 16 bytes for each lane, in the order in which `mma` takes them.
inline constexpr int kFragmentBytes = 512;

// An adapter begins with one of these for each adaptable layer. They are zero if it has no change.
// Each changed part of a fused layer has `tiles` of kRankTile, with zeros after its rank.
//   down  [slice, down_tiles, steps, 2]       8 ranks by kLowRankStep inputs
//   up    [change_units, tiles]               kChangeCols weight rows by kRankTile ranks
struct LayerChange {
  int64_t down;  // Bytes from the start of the adapter.
  int64_t up;
  int32_t tiles;
  int32_t down_tiles;
  // Part i has the tiles of `down` from i * tiles, and the weight rows before part_ends[i]. If they
  // alternate, as in a gated layer, each group of 8 is instead of the other part than the last.
  int32_t part_ends[kMaxAdaptedParts - 1];
  bool alternates;
};

struct AdapterGroup {
  const uint8_t* adapter;    // Null for rows without one. Their changes are -0, which adds nothing.
  int32_t rows[kGroupRows];  // Negative after the last.
};

struct AdapterGroups {
  const AdapterGroup* groups;
  int32_t count;
};

using BlockSums = float2[kMaxAdaptedParts][32 * kLowRankWarps];

struct ClusterLedger {
  BlockSums of_blocks[kLowRankBlocks];
  uint32_t arrivals;  // Zero at first.
};

struct LowRankParams {
  const AdapterGroups* rows;
  const void* x;
  DeviceCodes codes;
  uint16_t* changes;
  ClusterLedger* ledgers;  // For each cluster. Hopper's kernel needs none.
  int32_t x_stride;
  int32_t inputs;
  int32_t steps;  // Of each slice of the inputs.
  int32_t units;
  int32_t layer;  // Among the LayerChanges.
};

}  // namespace warploom::cuda
