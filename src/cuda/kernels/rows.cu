#include "cuda/kernels/head.cuh"
#include "cuda/kernels/norm.cuh"

namespace warploom::cuda {
namespace {

template <typename T>
__device__ void embed(const EmbedParams& p) {
  let_next_kernel_start();
  if (blockIdx.x >= p.step->row_count) return end_without_work();
  const DeviceRow row = p.step->rows[blockIdx.x];
  wait_for_previous_kernel();

  const float scale = unpack<T>(pack<T>(p.scale, 0)).x;
  const int64_t token = row.token == kTokenFromSlot ? p.slot_tokens[row.slot] : row.token;
  for (int col = 8 * threadIdx.x; col < p.width; col += 8 * blockDim.x) {
    Vector value = Vector::load(static_cast<const T*>(p.tokens) + token * p.table_stride + col);
#pragma unroll
    for (float& one : value.at) one *= scale;
    if (p.positions != nullptr) {
      value += Vector::load(static_cast<const T*>(p.positions) +
                            int64_t{row.position} * p.table_stride + col);
    }
    value.store(static_cast<T*>(p.out) + int64_t{blockIdx.x} * p.out_stride + col);
  }
}

template <typename T>
__device__ void normalize(const NormParams& p) {
  let_next_kernel_start();
  const int rows = *p.rows;
  if (blockIdx.x > 0 && blockIdx.x >= rows) return;
  const RowNorm<T> norm(p);
  wait_for_previous_kernel();
  if (rows == 0) return;

  const T* in = static_cast<const T*>(p.in) + int64_t{blockIdx.x} * p.in_stride;
  Vector values[kNormVectors] = {};
  for_each_vector(p.width, [&](int i, int col) { values[i] = Vector::load(in + col); });
  norm.write(blockIdx.x, values);
}

template <typename T>
__device__ void add_normalized(const AddNormalizedParams& p) {
  let_next_kernel_start();
  if (blockIdx.x >= *p.rows) return end_without_work();
  const RowNorm<T> norm(p);
  const float scale = p.scale != nullptr ? *p.scale : 1;
  wait_for_previous_kernel();

  T* branch = static_cast<T*>(const_cast<void*>(p.in)) + int64_t{blockIdx.x} * p.in_stride;
  T* sum = static_cast<T*>(p.out) + int64_t{blockIdx.x} * p.out_stride;
  Vector values[kNormVectors] = {};
  uint4 before[kNormVectors];
  for_each_vector(p.width, [&](int i, int col) {
    values[i] = Vector::load(branch + col);
    before[i] = *reinterpret_cast<const uint4*>(sum + col);
  });
  norm.apply(values);
  for_each_vector(p.width, [&](int i, int col) {
    values[i] += Vector::unpacked<T>(before[i]);
#pragma unroll
    for (float& value : values[i].at) value *= scale;
    values[i].store(sum + col);
    Vector{}.store(branch + col);
  });
}

template <typename T>
__device__ void multiply(const MultiplyParams& p) {
  let_next_kernel_start();
  if (blockIdx.x >= *p.rows) return end_without_work();
  wait_for_previous_kernel();
  const int64_t row = blockIdx.x;
  const T* factors = static_cast<const T*>(p.factors) + row * p.factors_stride;
  for (int col = 8 * threadIdx.x; col < p.width; col += 8 * blockDim.x) {
    Vector values = Vector::load(static_cast<const T*>(p.in) + row * p.in_stride + col);
    const Vector by = Vector::load(factors + (p.by_sigmoid ? 0 : col));
    const float sigmoid = 1 / (1 + __expf(-by.at[0]));
#pragma unroll
    for (int i = 0; i < 8; ++i) values.at[i] *= p.by_sigmoid ? sigmoid : by.at[i];
    values.store(static_cast<T*>(p.out) + row * p.out_stride + col);
  }
}

template <typename T>
__device__ void quantize(const QuantizeParams& p) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  if (p.rows != nullptr && blockIdx.x >= *p.rows) return;
  const T* row = static_cast<const T*>(p.values) + int64_t{blockIdx.x} * p.stride;
  // Calls visit(col, values) for each of this thread's vectors, in whole warps.
  const auto for_each = [&](auto visit) {
    for (int col = 8 * threadIdx.x; col < round_up(p.width, 8 * 32); col += 8 * kQuantizeThreads) {
      visit(col, col < p.width ? Vector::load(row + col) : Vector{});
    }
  };
  float largest = 0;
  if (p.codes.by_rows) {
    for_each([&](int, const Vector& values) { largest = fmaxf(largest, values.largest()); });
    largest = reduce_block(largest, Max{});
  }
  for_each([&](int col, const Vector& values) {
    store_codes(p.codes, blockIdx.x, col, p.width, values, largest);
  });
}

}  // namespace

extern "C" __global__ void rotary_angles(const RotaryAnglesParams p) {
  let_next_kernel_start();
  if (blockIdx.x >= p.step->row_count) return end_without_work();
  const auto [cos, sin] = cos_sin(p.step->rows[blockIdx.x].position, p.frequencies[threadIdx.x]);
  wait_for_previous_kernel();
  float* angles = p.angles + blockIdx.x * p.stride + threadIdx.x;
  angles[0] = cos * p.scale;
  angles[blockDim.x] = sin * p.scale;
}

extern "C" __global__ void copy_rows(const CopyRowsParams p) {
  let_next_kernel_start();
  const bool in_use = blockIdx.x < *p.rows;
  const int64_t row =
      in_use && p.gathers != nullptr ? p.gathers->outputs[blockIdx.x].row : blockIdx.x;
  if (in_use || blockIdx.x == 0) wait_for_previous_kernel();
  for (int i = threadIdx.x; in_use && 8 * i < p.cols; i += blockDim.x) {
    static_cast<uint4*>(p.out)[int64_t{blockIdx.x} * (p.out_stride / 8) + i] =
        static_cast<const uint4*>(p.in)[row * (p.in_stride / 8) + i];
  }
}

extern "C" __global__ void cap_values(const CapParams p) {
  let_next_kernel_start();
  const int blocks = ceil_div(p.stride, 4 * kCapThreads);
  const int row = blockIdx.x / blocks, col = 4 * (blockIdx.x % blocks * kCapThreads + threadIdx.x);
  if (row >= *p.rows || col >= p.stride) return end_without_work();
  wait_for_previous_kernel();
  float4& four = *reinterpret_cast<float4*>(p.values + int64_t{row} * p.stride + col);
  const auto capped = [&](float value) { return p.cap * tanhf(value / p.cap); };
  four = {capped(four.x), capped(four.y), capped(four.z), capped(four.w)};
}

extern "C" __global__ void count_layer(const CountLayerParams p) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  *p.reported = *p.count += p.layers;
}

#define WL_ROW_KERNELS(T)                                                                  \
  extern "C" __global__ void embed_##T(const __grid_constant__ EmbedParams params) {       \
    embed<T>(params);                                                                      \
  }                                                                                        \
  extern "C" __global__ __launch_bounds__(1024) void normalize_##T(                        \
      const __grid_constant__ NormParams params) {                                         \
    normalize<T>(params);                                                                  \
  }                                                                                        \
  extern "C" __global__ __launch_bounds__(1024) void add_normalized_##T(                   \
      const __grid_constant__ AddNormalizedParams params) {                                \
    add_normalized<T>(params);                                                             \
  }                                                                                        \
  extern "C" __global__ void multiply_##T(const __grid_constant__ MultiplyParams params) { \
    multiply<T>(params);                                                                   \
  }                                                                                        \
  extern "C" __global__ void quantize_##T(const __grid_constant__ QuantizeParams params) { \
    quantize<T>(params);                                                                   \
  }
WL_ROW_KERNELS(float16)
WL_ROW_KERNELS(bfloat16)

}  // namespace warploom::cuda
