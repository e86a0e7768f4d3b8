// The kernels around the experts' products: routing, dispatch and combine.
//
// Work:   `route` gives a row a warp, which chooses its experts and counts them. `dispatch` and
//         `combine` give it a block. Routed rows lie expert by expert, each expert's from a
//         multiple of kSpanAlignment, and the first block of `dispatch` lists them as spans.
// Order:  an expert's rows lie in the order in which atomics counted them. It varies, but no bit of
//         a product depends on a row's place. `combine` sums in the order of choice.
// Graphs: every count stays in device memory.
// Needs:  widths and strides that are multiples of 8.
#pragma once

#include <cstdint>

#include "backend/experts.h"
#include "cuda/kernels/codes.h"
#include "cuda/kernels/spans.h"

namespace warploom::cuda {

struct alignas(16) Choice {
  int32_t expert;
  int32_t rank;   // Among the expert's rows.
  int32_t place;  // Among the routed rows; from `dispatch`.
  float weight;
};

// What the three kernels share.
struct RoutingState {
  const int32_t* rows;
  ExpertsShape shape;
  Choice* choices;  // [rows, top_k]
  int32_t* counts;  // [experts]; zero until `route`, and again after `combine`.
};

inline constexpr int kRouteRows = 4;  // Of a block.
inline constexpr int kFewestRouted = 64;
// X(the most experts): each power of two from that.
#define WARPLOOM_ROUTE_SIZES(X) X(64) X(128) X(256) X(512)

struct RouteParams : RoutingState {
  const float* logits;
  int32_t stride;
  Routing routing;
};

struct DispatchParams : RoutingState {
  const void* in;
  void* out;
  DeviceCodes codes;  // If there are any, they are written instead of `out`.
  int32_t stride;     // Of both matrices.
  int32_t width;
  int32_t span_rows;  // The most in one.
  Span* spans;
  SpanCounts* span_counts;
  ExpertLoad* load;
};

inline constexpr int kCombineThreads = 256;

struct CombineParams : RoutingState {
  const void* routed;
  void* residual;
  int32_t stride;  // Of both matrices.
  int32_t width;
};

}  // namespace warploom::cuda
