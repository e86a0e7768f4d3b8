// The kernels that only warploom.ops needs between ranks. They stand where the engine routes, and
// add what DeepEP's layouts have beyond kernels/experts.h.
#pragma once

#include <cstdint>

#include "cuda/kernels/experts.h"
#include "cuda/kernels/ops.h"

namespace warploom::cuda {

// A caller's [tokens, top_k].
struct ChoiceTable {
  Numbers row;
  int64_t row_stride = 0;
};

// For one block. An index that names no expert is no choice.
struct TakeChoicesParams : RoutingState {
  ChoiceTable indices;
  ExpertsShape given;
  // Then `shape` has the ranks for experts, and a token's choice r is rank r if that has any of its
  // experts. Each rank's tokens keep their order.
  bool by_ranks;
  int32_t most_rows;  // For one expert. Only indices that repeat can exceed it.
};

inline constexpr int kSendThreads = 256;

// After `dispatch`. Each routed row gets its origin, and then its token's `words`. The origin of
// choice c from member m is c * members + m, where c counts through all tokens.
struct SendWordsParams : RoutingState {
  const int32_t* words;  // [tokens, width]
  int32_t width;
  int32_t members;
  int32_t index;
  int32_t* to[kMaxPeers];  // [routed rows, 1 + width]
};

// Sends each routed row to row c of its origin's matrix, and points this rank's choices there.
struct SendBackParams : RoutingState {
  const void* routed;  // [experts, expert_room, row_words]
  int32_t row_words;   // Of 16 bytes.
  int32_t experts;     // Of this rank. They divide the grid.
  int32_t expert_room;
  const int32_t* held_counts;
  const int32_t* origins;
  int32_t origin_stride;
  int32_t members;
  void* to[kMaxPeers];
  int32_t inbox_rows;
  ChoiceTable weights;
};

// A thread for each token. `firsts` is all -1 before. A place that is no row is no choice.
struct ListPlacesParams {
  Manifest manifest;  // Of all members' tokens in a row.
  int32_t tokens;
  int32_t rows;
  ChoiceTable places;
  ChoiceTable weights;
};

}  // namespace warploom::cuda
