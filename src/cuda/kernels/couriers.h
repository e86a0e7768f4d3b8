// Moving a product's rows between GPUs while it runs. Each member owns its `share_of` the tokens.
//
// Work:   in a gather, x is filled from the memory of its rows' owners. In a scatter, the results
//         go to a slot on their owners' GPUs, to be summed there. Both are cut into legs, each a
//         band of rows by a panel of bytes, in the order in which the product needs or makes them.
//         A linked product has three more warps in every block. Two are couriers, which claim a
//         leg's parcels one at a time. The herald tells the block's producer which legs have
//         arrived, or all couriers which tiles have been stored. So no warp that multiplies waits
//         for a link, and no multiprocessor is set aside.
//         With experts, a gather fetches each token once and copies it to all its routed rows. A
//         scatter sums each token's results first, so its tiles go through slabs of columns.
//         `carry` is the couriers without a product.
// Order:  rows are copied, and a token's results are summed as `combine` does. No bit changes.
// Graphs: every count stays in device memory, and a kernel leaves its ledger as it found it.
// Hazard: on a shared GPU, a block may not start until another has ended. So a gather's parcels go
//         to whichever blocks run, and a scatter's couriers wait for no tile until all do.
// Needs:  the members meet before a gather, and after a scatter.
#pragma once

#include <cstdint>

#include "backend/shares.h"
#include "cuda/kernels/peers.h"

namespace warploom::cuda {

// Tiles that run together cover this many rows, and so about as many weight rows: that shape reads
// the fewest bytes past L2.
inline constexpr int kBandRows = 2048;
inline constexpr int kScatterSlabs =
    4;  // Each reads x again, and the last leaves after the product.
inline constexpr int kPanelBytes = 32 * 16;  // At most. A lane takes 16 bytes of a row.
inline constexpr int kMaxLegs = 1 << 16;
inline constexpr int kCarryThreads = 256;

struct Ledger {  // Zeros at first.
  unsigned long long link_free_ns;
  int32_t started_blocks;
  uint32_t ended_blocks;
  int32_t claimed_parcels;
  int32_t done[kMaxLegs];  // Parcels in a gather, and tiles in a scatter.
};

// One member's end of its links.
struct Link {
  int32_t members;
  int32_t index;
  Ledger* ledger;
  float ns_per_byte = 0;  // Holds the couriers to the speed of a real link, in benchmarks.
};

// A token's choice, as the rank with its expert sees it.
struct alignas(8) Placed {
  int32_t place;  // Among the routed rows, or negative if the expert is elsewhere.
  float weight;
};

// Which tokens this rank's routed rows hold. Token t is row t % room of member t / room.
struct Manifest {
  Placed* choices;  // [members * room, top_k]; null without experts.
  int32_t* firsts;  // For each routed row: its token, or -1 unless it is that token's first.
  int32_t room;
  int32_t top_k;
};

enum class Direction : uint8_t { kGather, kScatter };

// All its matrices have the same stride.
struct Transfer : Link {
  Direction direction;
  const int32_t* rows;  // Of x in a gather, and the tokens in a scatter.
  char* local;          // x, or the results.
  // In a gather, each member's rows. In a scatter, this member's slot there, from the owner's first
  // row.
  char* peers[kMaxPeers];
  int32_t stride_bytes;
  int32_t row_bytes;  // A multiple of 16.
  Manifest manifest;

  // For a scatter with experts. The sums of the rank's own rows go to `partial`.
  char* partial;
  bool adds;  // Every sum takes in its row of `partial`.
  bool is_float16;

  // The product sets these.
  int32_t cluster_rows = 32;
  int32_t panel_bytes = kPanelBytes;

  constexpr bool has_experts() const { return manifest.choices != nullptr; }

  // A member starts a gather with its own rows and ends a scatter with them. That spares it a wait,
  // and keeps all links busy. In clusters, and at most as many as cover the rows.
  constexpr int turn(int all_rows) const {
    if (has_experts()) return 0;
    const Share own = share_of(all_rows, members, index);
    return direction == Direction::kGather ? own.first / cluster_rows
                                           : ceil_div(own.end(), cluster_rows);
  }
};

// The scales of FP8 rows are few, and go ahead of a gather. They are laid out as in codes.h.
struct FetchScalesParams {
  Transfer transfer;
  const float* from[kMaxPeers];
  float* to;
  int32_t from_stride;
  int32_t to_stride;
  int32_t blocks;
};

}  // namespace warploom::cuda
