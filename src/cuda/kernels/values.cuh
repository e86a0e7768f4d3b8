// 16-bit values in registers and memory, and reductions over them.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

#include "cuda/kernels/ptx.cuh"

namespace warploom::cuda {

// Kernel names end in one of these.
using float16 = __half;
using bfloat16 = __nv_bfloat16;

template <typename T>
inline constexpr bool kIsHalf = false;
template <>
inline constexpr bool kIsHalf<float16> = true;

// X(dtype, ...) for each that the tensor cores take.
#if __CUDA_ARCH__ >= 800
#define WARPLOOM_TENSOR_DTYPES(X, ...) X(float16, __VA_ARGS__) X(bfloat16, __VA_ARGS__)
#else
#define WARPLOOM_TENSOR_DTYPES(X, ...) X(float16, __VA_ARGS__)
#endif

template <typename T>
using PairOf = std::conditional_t<kIsHalf<T>, __half2, __nv_bfloat162>;

template <typename T>
__device__ uint32_t pack(float low, float high) {
  uint32_t pair;
  if constexpr (kLevel < 80 && kIsHalf<T>) {
    reinterpret_cast<__half2&>(pair) = __floats2half2_rn(low, high);
  } else if constexpr (kLevel < 80) {
    reinterpret_cast<__nv_bfloat162&>(pair) = __floats2bfloat162_rn(low, high);
  } else if constexpr (kIsHalf<T>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

template <typename T>
__device__ float2 unpack(uint32_t pair) {
  if constexpr (kIsHalf<T>) {
    return __half22float2(reinterpret_cast<const __half2&>(pair));
  } else {
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)};
  }
}

// From level 90: to += eight packed values, without waiting for memory.
template <typename T>
__device__ void add_packed(T* to, uint4 bits) {
#define WL_ADD_PACKED(type)                                                                       \
  asm volatile("red.global.add.noftz.v4." type " [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(bits.x), \
               "r"(bits.y), "r"(bits.z), "r"(bits.w)                                              \
               : "memory")
  if constexpr (kIsHalf<T>) {
    WL_ADD_PACKED("f16x2");
  } else {
    WL_ADD_PACKED("bf16x2");
  }
}

template <typename T>
__device__ uint32_t multiply_pairs(uint32_t a, uint32_t b) {
  const PairOf<T> product =
      __hmul2_rn(reinterpret_cast<const PairOf<T>&>(a), reinterpret_cast<const PairOf<T>&>(b));
  return reinterpret_cast<const uint32_t&>(product);
}

// Eight neighbouring values: 16 bytes of a 16-bit matrix.
struct Vector {
  float at[8];

  template <typename T>
  __device__ static Vector unpacked(uint4 bits) {
    const float2 a = unpack<T>(bits.x), b = unpack<T>(bits.y);
    const float2 c = unpack<T>(bits.z), d = unpack<T>(bits.w);
    return {a.x, a.y, b.x, b.y, c.x, c.y, d.x, d.y};
  }

  template <typename T>
  __device__ uint4 packed() const {
    return {pack<T>(at[0], at[1]), pack<T>(at[2], at[3]), pack<T>(at[4], at[5]),
            pack<T>(at[6], at[7])};
  }

  template <typename T>
  __device__ static Vector load(const T* from) {
    return unpacked<T>(*reinterpret_cast<const uint4*>(from));
  }

  __device__ static Vector load(const float* from) {
    const float4 a = reinterpret_cast<const float4*>(from)[0];
    const float4 b = reinterpret_cast<const float4*>(from)[1];
    return {a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w};
  }

  template <typename T>
  __device__ void store(T* to) const {
    *reinterpret_cast<uint4*>(to) = packed<T>();
  }

  __device__ void store(float* to) const {
    reinterpret_cast<float4*>(to)[0] = {at[0], at[1], at[2], at[3]};
    reinterpret_cast<float4*>(to)[1] = {at[4], at[5], at[6], at[7]};
  }

  __device__ void operator+=(const Vector& other) {
#pragma unroll
    for (int i = 0; i < 8; ++i) at[i] += other.at[i];
  }

  __device__ float sum_of_squares() const {
    float sum = 0;
#pragma unroll
    for (const float value : at) sum = fmaf(value, value, sum);
    return sum;
  }

  __device__ float largest() const {
    float magnitude = 0;
#pragma unroll
    for (const float value : at) magnitude = fmaxf(magnitude, fabsf(value));
    return magnitude;
  }
};

struct Sum {
  template <typename V>
  __device__ V operator()(V a, V b) const {
    return a + b;
  }
};

struct Max {
  template <typename V>
  __device__ V operator()(V a, V b) const {
    return max(a, b);
  }
};

struct Min {
  template <typename V>
  __device__ V operator()(V a, V b) const {
    return min(a, b);
  }
};

// Over each aligned run of kLanes lanes, all of which get the same bits.
template <int kLanes, typename V, typename Op>
__device__ V reduce_lanes(V value, Op op) {
#pragma unroll
  for (int distance = 1; distance < kLanes; distance *= 2) {
    value = op(value, __shfl_xor_sync(kWholeWarp, value, distance));
  }
  return value;
}

// The same for integers over the whole warp, which is one instruction from level 80.
template <typename V, typename Op>
__device__ V reduce_warp(V value, [[maybe_unused]] Op op) {
#if __CUDA_ARCH__ >= 800
  if constexpr (std::is_same_v<Op, Sum>) return __reduce_add_sync(kWholeWarp, value);
  if constexpr (std::is_same_v<Op, Max>) return __reduce_max_sync(kWholeWarp, value);
  if constexpr (std::is_same_v<Op, Min>) return __reduce_min_sync(kWholeWarp, value);
#else
  return reduce_lanes<32>(value, op);
#endif
}

// Over the block, all of which gets the result. Zero must be neutral for `op`.
template <typename V, typename Op>
__device__ V reduce_block(V value, Op op) {
  __shared__ V of_warp[32];
  const unsigned lane = threadIdx.x % 32;
  value = reduce_lanes<32>(value, op);
  __syncthreads();  // The previous reduction has been read.
  if (lane == 0) of_warp[threadIdx.x / 32] = value;
  __syncthreads();
  return reduce_lanes<32>(lane < blockDim.x / 32 ? of_warp[lane] : V{0}, op);
}

// The sum of `value` over this thread and those before it; `total` is that over the block. It
// needs 1,024 threads, and a barrier between two calls.
template <typename V>
__device__ V scan_block(V value, V& total) {
  __shared__ V of_warp[32];
  const int lane = threadIdx.x % 32;
  const int warp = threadIdx.x / 32;
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const V before = __shfl_up_sync(kWholeWarp, value, distance);
    if (lane >= distance) value += before;
  }
  if (lane == 31) of_warp[warp] = value;
  __syncthreads();
  total = reduce_lanes<32>(of_warp[lane], Sum{});
  return value + reduce_lanes<32>(lane < warp ? of_warp[lane] : 0, Sum{});
}

// Among four neighbouring lanes: word i of lane j trades places with word j of lane i.
__device__ inline uint4 transpose_quad(uint4 words) {
  const auto trade = [](uint32_t& a, uint32_t& b, int distance) {
    const bool upper = (threadIdx.x & distance) != 0;
    const uint32_t got = __shfl_xor_sync(kWholeWarp, upper ? a : b, distance);
    a = upper ? got : a;
    b = upper ? b : got;
  };
  trade(words.x, words.y, 1);
  trade(words.z, words.w, 1);
  trade(words.x, words.z, 2);
  trade(words.y, words.w, 2);
  return words;
}

__device__ inline float fast_inverse(float x) {
  float y;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

__device__ inline float fast_tanh(float x) {
  float y;
  asm("tanh.approx.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

inline constexpr float kLog2E = 1.4426950408889634F;

__device__ inline float fast_exp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

}  // namespace warploom::cuda
