// The `route` of experts.h. Lane l of a row's warp has experts l, l + 32, and so on.
#include "cuda/kernels/experts.h"
#include "cuda/kernels/values.cuh"

namespace warploom::cuda {
namespace {

// A key as an integer of the same order. Only an expert that may not be chosen has kBarred.
using Order = uint32_t;
constexpr Order kBarred = 0;

__device__ Order order_of(float key) {
  const uint32_t bits = __float_as_uint(key + 0.0F);  // No -0.
  return bits >> 31 != 0 ? ~bits : bits | 0x80000000U;
}

template <int kExperts>
class Router {
 public:
  __device__ explicit Router(const RouteParams& params) : p_(params) {
    const float* bias = p_.routing.selection_bias;
    for_each_expert([&](int i, int expert) { keys_[i] = bias != nullptr ? bias[expert] : 0; });
  }

  __device__ void route(int first_row, int row) {
    Choice* choice = p_.choices + row * p_.shape.top_k + lane_;
    if (p_.run_rows != nullptr &&
        row % p_.run_room >= load_past_l1(p_.run_rows + row / p_.run_room)) {
      if (lane_ < p_.shape.top_k) *choice = {.expert = -1};
      return;
    }
    score(p_.logits + int64_t{first_row + row} * p_.stride);
    Order orders[kOwn] = {};
    for_each_expert([&](int i, int) {
      keys_[i] = fmaxf(keys_[i] + scores_[i], -INFINITY);  // No NaN.
      orders[i] = order_of(keys_[i]);
    });
    if (p_.routing.groups.groups > 1) bar_groups(orders);

    Choice own{};  // Lane j has choice j.
    int chosen = 0;
    float total = 0;
    for (int i = 0; i < p_.shape.top_k; ++i) {
      const auto [expert, score] = take_best(orders);
      total += score;
      const bool is_held = expert >= p_.held.first && expert < p_.held.end();
      if (lane_ != i) continue;
      own = {.expert = static_cast<int16_t>(is_held ? expert - p_.held.first : -1),
             .weight = score};
      chosen = expert;
    }
    if (lane_ >= p_.shape.top_k) return;
    if (p_.routing.renormalize) own.weight /= total + kRenormalizeFloor;
    own.weight *= p_.routing.scale;
    if (p_.routing.expert_scales != nullptr) own.weight *= p_.routing.expert_scales[chosen];
    if (own.expert >= 0) own.rank = atomicAdd(p_.counts + own.expert, 1);
    *choice = own;
  }

 private:
  static constexpr int kOwn = kExperts / 32;

  struct Best {
    int expert;
    float score;
  };

  template <typename Visit>
  __device__ void for_each_expert(Visit visit) const {
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      if (32 * i + lane_ < p_.shape.experts) visit(i, 32 * i + lane_);
    }
  }

  __device__ void score(const float* logits) {
    for_each_expert([&](int i, int expert) { scores_[i] = logits[expert]; });
    if (p_.routing.scoring == Routing::Scoring::kSigmoid) {
      for_each_expert([&](int i, int) { scores_[i] = fast_inverse(1 + expf(-scores_[i])); });
      return;
    }
    float largest = -INFINITY;
    for_each_expert([&](int i, int) { largest = fmaxf(largest, scores_[i]); });
    largest = reduce_lanes<32>(largest, Max{});
    float sum = 0;
    for_each_expert([&](int i, int) { sum += scores_[i] = expf(scores_[i] - largest); });
    const float inverse = fast_inverse(reduce_lanes<32>(sum, Sum{}));
    for_each_expert([&](int i, int) { scores_[i] *= inverse; });
  }

  // Lane g ranks group g.
  __device__ void bar_groups(Order (&orders)[kOwn]) const {
    __shared__ float all_keys[kRouteRows][kExperts];
    float* keys = all_keys[threadIdx.x / 32];
    for_each_expert([&](int i, int expert) { keys[expert] = keys_[i]; });
    __syncwarp();

    const auto [groups, kept_groups, by_two_best] = p_.routing.groups;
    const int size = p_.shape.experts / groups;
    float best = -INFINITY, second = -INFINITY;
    for (int i = 0; lane_ < groups && i < size; ++i) {
      const float key = keys[lane_ * size + i];
      second = fmaxf(second, fminf(best, key));
      best = fmaxf(best, key);
    }
    const float own = by_two_best && size > 1 ? fmaxf(best + second, -INFINITY) : best;
    int ahead = 0;
    for (int group = 0; group < groups; ++group) {
      const float other = __shfl_sync(kWholeWarp, own, group);
      ahead += other > own || (other == own && group < lane_);
    }
    const unsigned kept = __ballot_sync(kWholeWarp, ahead < kept_groups);
    for_each_expert([&](int i, int expert) {
      if ((kept >> expert / size) % 2 == 0) orders[i] = kBarred;
    });
  }

  __device__ Best take_best(Order (&orders)[kOwn]) const {
    Order order = orders[0];
    Best own{lane_, scores_[0]};
#pragma unroll
    for (int i = 1; i < kOwn; ++i) {
      if (orders[i] > order) order = orders[i], own = {32 * i + lane_, scores_[i]};
    }
    const bool leads = order == reduce_warp(order, Max{});
    const int expert = reduce_warp(leads ? own.expert : kExperts, Min{});
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      if (32 * i + lane_ == expert) orders[i] = kBarred;
    }
    return {expert, __shfl_sync(kWholeWarp, own.score, expert % 32)};
  }

  const RouteParams& p_;
  int lane_ = threadIdx.x % 32;
  float scores_[kOwn] = {};
  float keys_[kOwn] = {};
};

template <int kExperts>
__device__ void route(const RouteParams& p) {
  let_next_kernel_start();
  Router<kExperts> router(p);
  const int row = kRouteRows * blockIdx.x + warp_index();
  const Share own = p.own_rows();
  const bool in_use = row < own.count;
  if (in_use || row == 0) wait_for_previous_kernel();
  if (in_use) router.route(own.first, row);
}

}  // namespace

#define WL_ROUTE(experts)                                                        \
  extern "C" __global__ __launch_bounds__(32 * kRouteRows) void route_##experts( \
      const __grid_constant__ RouteParams params) {                              \
    route<experts>(params);                                                      \
  }
WARPLOOM_ROUTE_SIZES(WL_ROUTE)

}  // namespace warploom::cuda
