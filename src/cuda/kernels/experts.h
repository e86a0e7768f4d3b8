// The kernels around the experts' products: routing, dispatch and combine.
//
// Work:   `route` gives a row a warp, which chooses its experts and counts them. `dispatch`
//         gives it a block, and `combine` a few. Routed rows lie expert by expert, each expert's
//         from a multiple of kSpanAlignment, and the first block of `dispatch` lists them as spans.
//         Where ranks hold whole experts, each takes its share of the rows. `place_rows` trades
//         their counts and lists the spans. `dispatch` then writes each row straight to its place
//         on its expert's GPU, already in FP8 if that takes it, and `combine` reads the results
//         from there. The ranks meet after `dispatch` and before `combine`.
//         With many rows, `dispatch` posts them instead: it writes each row once, to an outbox, and
//         only its places to the others, whose first product fetches it as couriers.h describes.
//         Ranks that hold a part of every expert then work so too.
// Order:  an expert's rows lie in the order in which atomics counted them. It varies, but no bit of
//         a product depends on a row's place. `combine` sums in the order of choice.
// Graphs: every count stays in device memory.
// Needs:  widths and strides that are multiples of 8.
#pragma once

#include <cstdint>

#include "backend/experts.h"
#include "backend/shares.h"
#include "cuda/kernels/couriers.h"
#include "cuda/kernels/spans.h"

namespace warploom::cuda {

struct alignas(16) Choice {
  int16_t expert;  // Negative if there is none, and then so is the place.
  int16_t holder;  // Of the expert, among the ranks; from `dispatch`.
  int32_t rank;    // Among the expert's rows that come from here.
  int32_t place;   // Among the routed rows; from `dispatch`.
  float weight;
};

// What the three kernels share.
struct RoutingState {
  const int32_t* rows;  // Or null, for `fixed_rows`.
  ExpertsShape shape;
  Choice* choices;  // [rows, top_k]
  int32_t* counts;  // [experts]; zero until `route`, and again after their last use.
  // Which part of the rows is this rank's. `choices` counts from the first of them.
  int32_t parts = 1;
  int32_t part = 0;
  int32_t fixed_rows = 0;

  constexpr Share own_rows() const {
    if (rows == nullptr) return {0, fixed_rows};
    return parts == 1 ? Share{0, *rows} : share_of(*rows, parts, part);
  }
};

inline constexpr int kRouteRows = 4;  // Of a block.
inline constexpr int kFewestRouted = 64;
// X(the most experts): each power of two from that.
#define WARPLOOM_ROUTE_SIZES(X) X(64) X(128) X(256) X(512)

struct RouteParams : RoutingState {
  const float* logits;
  int32_t stride;
  Routing routing;
  Share held;  // Only these experts' choices are kept, and they count from the first.
  // If not null, the rows lie in runs of equal room, and so many of each are in use.
  const int32_t* run_rows = nullptr;
  int32_t run_room = 0;
};

struct SpanList {
  int32_t span_rows;  // The most in one.
  Span* spans;
  SpanCounts* counts;
  ExpertLoad* load;
};

struct PlaceRowsParams : RoutingState {  // A warp for each rank.
  PeerLinks links;
  int32_t* first_rows;  // [experts]: where the rows from here begin, on each expert's GPU.
  SpanList list;        // May be empty.
  bool all_hold_all = false;
  int32_t* firsts = nullptr;  // Of this rank's Manifest, if rows are posted.
  // For warploom.ops. If not 0, each expert has room for so many rows, and is told its count.
  int32_t expert_room = 0;
  int32_t* held_counts = nullptr;
  int32_t sizes = 0;  // Unless all ranks' are equal, those counts are -1.
};

struct RoutedRows {
  void* data;
  DeviceCodes codes;  // If there are any, they are written instead of `data`.
};

struct DispatchParams : RoutingState {
  const void* in;
  int32_t stride;  // Of all matrices.
  int32_t width;
  bool by_rows;  // Some codes are.
  bool posts;    // `out` is then the outboxes.
  SpanList list;
  const int32_t* first_rows;  // From `place_rows`, or null if this rank has all experts.
  int32_t holders;
  RoutedRows out[kMaxPeers];

  // To post the rows.
  Manifest manifests[kMaxPeers];
  int32_t index;
  bool all_hold_all;
};

inline constexpr int kCombineThreads = 128;  // Each takes 8 columns.

constexpr int combine_blocks(int width) {
  return ceil_div(width, 8 * kCombineThreads);
}  // A row's.

struct CombineParams : RoutingState {
  void* residual;
  int32_t stride;  // Of all matrices.
  int32_t width;
  bool adds;  // Or else it overwrites.
  const void* routed[kMaxPeers];
};

}  // namespace warploom::cuda
