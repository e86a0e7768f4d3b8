// One warp's matrix products. Of every 8 x 8 values, lane 4g + t holds row g's pair from 2t.
#pragma once

#include "cuda/kernels/values.cuh"

namespace warploom::cuda {

// d += A B^T, with A [16, 16] and B [8, 16]. In `a` and `d`, the lower 8 rows follow the upper.
template <typename T>
__device__ void add_product(float (&d)[4], const uint32_t (&a)[4], const uint32_t* b) {
#define WL_MMA(type)                                                         \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                       \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  if constexpr (kIsHalf<T>) {
    WL_MMA("f16");
  } else {
    WL_MMA("bf16");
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

}  // namespace warploom::cuda
