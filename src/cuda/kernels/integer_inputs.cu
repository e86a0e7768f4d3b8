// `prepare_inputs` of integer_gemm.h.
#include "cuda/kernels/integer_gemm.h"
#include "cuda/kernels/values.cuh"

namespace warploom::cuda {
namespace {

template <typename T>
__device__ void prepare_row(const PrepareInputsParams& p, int64_t row, int expert) {
  extern __shared__ __align__(16) uint16_t staged[];
  const auto vector_at = [&](int col) -> uint4& { return *reinterpret_cast<uint4*>(staged + col); };
  float largest = 0;
  __syncthreads();  // The last row has been read.
  for (int col = 8 * threadIdx.x; col < p.inputs; col += 8 * kInputsThreads) {
    const uint4 bits = __ldcg(
        reinterpret_cast<const uint4*>(static_cast<const T*>(p.in) + row * p.in_stride + col));
    largest = fmaxf(largest, Vector::unpacked<T>(bits).largest());
    vector_at(col) = bits;
  }
  const float scale = int8_scale(reduce_block(largest, Max{}));  // Which also shares the row.
  const float inverse = __frcp_rn(scale);
  if (p.order == nullptr && threadIdx.x == 0) p.scales[row] = scale;

  for (int place = 8 * threadIdx.x; place < p.places; place += 8 * kInputsThreads) {
    if (p.order != nullptr) {
      const auto* order = reinterpret_cast<const int4*>(p.order + expert * p.places + place);
      const auto value = [&](int col) -> uint32_t { return col < 0 ? 0 : staged[col]; };
      const auto pair = [&](int low, int high) { return value(low) | value(high) << 16; };
      const int4 a = order[0], b = order[1];
      *reinterpret_cast<uint4*>(static_cast<T*>(p.out) + row * p.places + place) = {
          pair(a.x, a.y), pair(a.z, a.w), pair(b.x, b.y), pair(b.z, b.w)};
      continue;
    }
    const Vector values = Vector::unpacked<T>(place < p.inputs ? vector_at(place) : uint4{});
    uint32_t codes[2] = {};
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      codes[i / 4] |= (__float2int_rn(values.at[i] * inverse) & 0xff) << i % 4 * 8;
    }
    *reinterpret_cast<uint2*>(static_cast<int8_t*>(p.out) + row * p.places + place) = {codes[0],
                                                                                       codes[1]};
  }
}

template <typename T>
__device__ void prepare_inputs(const PrepareInputsParams& p) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  const int count = load_past_l1(p.count) * p.span_rows;
  for (int index = blockIdx.x; index < count; index += gridDim.x) {
    int4 span{0, index, index + 1};
    if (p.spans != nullptr) {
      span = load_past_l1(reinterpret_cast<const int4*>(p.spans + index / p.span_rows));
      span.y += index % p.span_rows;
    }
    if (span.y < span.z) prepare_row<T>(p, span.y, span.x);
  }
}

}  // namespace

#define WL_PREPARE_INPUTS(T)                                                       \
  extern "C" __global__ __launch_bounds__(kInputsThreads) void prepare_inputs_##T( \
      const __grid_constant__ PrepareInputsParams params) {                        \
    prepare_inputs<T>(params);                                                     \
  }
WL_PREPARE_INPUTS(float16)
WL_PREPARE_INPUTS(bfloat16)

}  // namespace warploom::cuda
