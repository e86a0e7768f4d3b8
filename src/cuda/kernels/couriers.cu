// The kernels of couriers.h that have no product.
#include "cuda/kernels/couriers.cuh"

namespace warploom::cuda {
namespace {

template <bool kExperts>
__device__ void carry_all(const Transfer& transfer) {
  const Couriers<kExperts> couriers(transfer);
  if (transfer.direction == Direction::kGather) {
    couriers.template gather<16>();
  } else {
    couriers.template scatter<16>([](int) { return 0; });
  }
  __syncthreads();
  if (warp_index() == 0) couriers.sign_off();
}

}  // namespace

extern "C" __global__ __launch_bounds__(kCarryThreads) void carry(
    const __grid_constant__ Transfer transfer) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  transfer.has_experts() ? carry_all<true>(transfer) : carry_all<false>(transfer);
}

extern "C" __global__ __launch_bounds__(kCarryThreads) void fetch_scales(
    const __grid_constant__ FetchScalesParams p) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  const Transfer& t = p.transfer;
  const int rows = load_past_l1(t.rows);
  for (int64_t at = blockIdx.x * kCarryThreads + threadIdx.x; at < int64_t{rows} * p.blocks;
       at += gridDim.x * kCarryThreads) {
    const auto row = static_cast<uint32_t>(at) % rows, block = static_cast<uint32_t>(at) / rows;
    const auto [token, member, row_there] = Origin::of(t, row, rows);
    if (token < 0) continue;
    const float scale = __ldcg(p.from[member] + block * p.from_stride + row_there);
    float* to = p.to + block * p.to_stride;
    if (!t.has_experts()) to[row] = scale;
#pragma unroll 4
    for (int choice = 0; choice < t.manifest.top_k; ++choice) {
      const int place = placed_choice(t.manifest, token, choice).place;
      if (place >= 0) to[place] = scale;
    }
  }
}

}  // namespace warploom::cuda
