// One warp's matrix products. Of every 8 x 8 values, lane 4g + t holds row g's pair from 2t.
#pragma once

#include <concepts>

#include "base/float8.h"
#include "cuda/kernels/values.cuh"

namespace warploom::cuda {

// Turing takes a product in two halves of its inputs, of which the second waits for the first.
inline constexpr int kProductParts = kLevel >= 80 ? 1 : 2;

// One part of d += A B^T, with A [16, 32 bytes] and B [8, 32 bytes]. In `a` and `d`, the lower 8
// rows follow the upper. BF16 needs level 80, and FP8 level 89.
template <typename T>
__device__ void add_part(float (&d)[4], const uint32_t (&a)[4], const uint32_t* b, int part) {
#define WL_MMA(k, type)                                                      \
  asm("mma.sync.aligned.m16n8k" #k ".row.col.f32." type "." type             \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                       \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  if constexpr (kLevel < 80) {
    static_assert(kIsHalf<T>);
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32"
        " {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(a[2 * part]), "r"(a[2 * part + 1]), "r"(b[part]));
  } else if constexpr (std::is_same_v<T, Float8>) {
    WL_MMA(32, "e4m3");
  } else if constexpr (kIsHalf<T>) {
    WL_MMA(16, "f16");
  } else {
    WL_MMA(16, "bf16");
  }
}

template <std::same_as<int8_t> T>
__device__ void add_part(int (&d)[4], const uint32_t (&a)[4], const uint32_t* b, int part) {
  if constexpr (kLevel < 80) {
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      asm("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0, %1}, {%2}, {%3}, {%0, %1};"
          : "+r"(d[2 * lower]), "+r"(d[2 * lower + 1])
          : "r"(a[2 * part + lower]), "r"(b[part]));
    }
  } else {
    asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32"
        " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
  }
}

template <typename T>
__device__ void add_product(float (&d)[4], const uint32_t (&a)[4], const uint32_t* b) {
#pragma unroll
  for (int part = 0; part < kProductParts; ++part) add_part<T>(d, a, b, part);
}

// The same for B [16, 32 bytes].
template <typename T>
__device__ void add_tile(float (&left)[4], float (&right)[4], const uint32_t (&a)[4],
                         const uint32_t (&b)[4]) {
#pragma unroll
  for (int part = 0; part < kProductParts; ++part) {
    add_part<T>(left, a, b, part);
    add_part<T>(right, a, b + 2, part);
  }
}

// Four matrices of 8 x 8 values of 16 bits. Lane 8i + r gives the address of row r of matrix i.
template <bool kTransposed = false>
__device__ void load_matrices(uint32_t (&pairs)[4], uint32_t address) {
#define WL_LDMATRIX(form)                                                                 \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" form ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])           \
               : "r"(address)                                                             \
               : "memory")
  if constexpr (kTransposed) {
    WL_LDMATRIX(".trans");
  } else {
    WL_LDMATRIX("");
  }
}

// The same for two, whose addresses the first 16 lanes give.
__device__ inline void load_matrices(uint32_t (&pairs)[2], uint32_t address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"
               : "=r"(pairs[0]), "=r"(pairs[1])
               : "r"(address)
               : "memory");
}

}  // namespace warploom::cuda
