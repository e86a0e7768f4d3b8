// One warp's matrix products, for up to 8 rows. Lane 4g + t holds row g: of every 8 columns, the
// pair from 2t. For B, a row is one of the result's columns.
#pragma once

#include "cuda/kernels/values.cuh"

namespace warploom::cuda {

// 8 columns of a result. The instruction has 8 more rows, which stay zero.
struct Fragment {
  float at[2] = {};
  float unused[2] = {};

  // Adds A B^T over 16 values, which are two pairs in each lane.
  template <typename T>
  __device__ void add_product(uint32_t a_low, uint32_t a_high, uint32_t b_low, uint32_t b_high) {
#define WL_MMA(type)                                                             \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                     \
      ".f32 {%0, %1, %2, %3}, {%4, %8, %5, %8}, {%6, %7}, {%0, %1, %2, %3};"     \
      : "+f"(at[0]), "+f"(at[1]), "+f"(unused[0]), "+f"(unused[1])               \
      : "r"(a_low), "r"(a_high), "r"(b_low), "r"(b_high), "r"(0))
    if constexpr (kIsHalf<T>) {
      WL_MMA("f16");
    } else {
      WL_MMA("bf16");
    }
  }
};

// Four matrices of 8 x 8 values of 16 bits. Lane 8i + r gives the address of row r of matrix i.
template <bool kTransposed>
__device__ void load_matrices(uint32_t (&pairs)[4], uint32_t address) {
#define WL_LDMATRIX(form)                                                               \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" form ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])         \
               : "r"(address)                                                           \
               : "memory")
  if constexpr (kTransposed) {
    WL_LDMATRIX(".trans");
  } else {
    WL_LDMATRIX("");
  }
}

}  // namespace warploom::cuda
