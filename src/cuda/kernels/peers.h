// Collectives through the memory of other GPUs of the host.
//
// Work:   block b of every member meets block b of the others, once for each round. It writes to
//         their inboxes, raises its flag there, and waits for theirs. `sum_rows` sends each row to
//         all members, or with many rows to one, which sends the sum back. It then adds that to the
//         residual and normalizes the row. `sum_own_rows` does that between a scatter and a
//         gather of couriers.h, for only the member's share of the rows, and meets on either side.
// Order:  the members' values are summed in their order in FP32, then added to the residual, and
//         rounded once. All ways give the same bits.
// Graphs: the rows and the count of rounds are in device memory.
// Hazard: rounds take two sets of slots in turn. A member writes a set again only after another
//         meeting, to which the others came after they had read it.
// Needs:  all members launch the same kernels on the same rows, and all their blocks fit at once.
#pragma once

#include <cstdint>

#include "cuda/kernels/rows.h"

namespace warploom::cuda {

inline constexpr int kMaxPeers = 8;
inline constexpr int kSlotBytes = 2 * kMaxRowWidth;
inline constexpr int kFlagsBytes = 128;

// A block's flags, then [2][members] slots.
constexpr int inbox_bytes(int members) { return kFlagsBytes + 2 * members * kSlotBytes; }

struct PeerLinks {
  char* inboxes[kMaxPeers];  // Each member's, for each block. Zeros at first.
  int32_t size;
  int32_t index;
  uint32_t patience;  // In ticks of 2^32 ns. A longer wait traps.
  // Members that share a GPU let no kernel start early: its waiting blocks could crowd out the
  // member that this one waits for.
  bool shares_gpu;
};

struct SumRowsParams {
  PeerLinks links;
  const void* partial;  // As `norm.in`, which is the residual and is written too.
  NormParams norm;      // Without a weight, there is none.
};

struct SumOwnRowsParams {
  PeerLinks links;
  const void* parts[kMaxPeers];  // The others' begin at this member's first row, and its own at 0.
  int32_t part_count;            // All members', or none.
  NormParams norm;
};

inline constexpr int kShareThreads = 512;

// Each member has a part of the matrix, and gets the others'.
struct ShareParams {
  PeerLinks links;
  const int32_t* rows;
  char* data;
  int32_t stride_bytes;
  // A member's part is these bytes of every row, which are multiples of 16. If `by_rows`, it is its
  // `share_of` the rows, up to the last edge.
  int32_t edges[kMaxPeers + 1];
  bool by_rows;
};

inline constexpr int kMaxParties = 32;  // Of a sum whose parts NCCL has brought.

// residual += the parts, as `sum_rows` does it. A thread takes one word of 16 bytes.
struct AddPartsParams {
  const void* parts[kMaxParties];
  void* residual;
  int64_t words;
  int32_t members;
  bool adds = true;  // Or else it overwrites.
};

}  // namespace warploom::cuda
