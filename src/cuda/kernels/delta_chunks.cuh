// The chunked form of the delta rule. For a chunk's rows, with S from before it, E = diag(exp(G))
// and B = diag(sigmoid(b)):
//
//   errors   R = V - E K S
//   updates  D = E (I + B below_diagonal(K K^T))^-1 B E^-1 R     the factor is the `solution`
//   results  O = E Q S + E up_to_diagonal(Q K^T) E^-1 D          the factor is the `scores`
//   state    S = exp(G_last) (S + K^T E^-1 D)
//
// Work:   delta_prepare makes all that does not depend on S, a block for each chunk and key head.
//         delta_scan goes through a sequence's chunks, a warp for each slice of S^T, while a
//         ScanFeed brings the records. delta_finish applies the gated norm.
// Order:  operands are FP16; sums, the inverse and S are FP32. Only ratios of decays that are at
//         most 1 are formed. Later rows add exact zeros to a row.
#pragma once

#include "cuda/kernels/delta.cuh"
#include "cuda/kernels/mma.cuh"

namespace warploom::cuda {

inline constexpr int kRowTiles = kPageTokens / 16;
inline constexpr int kKeyTiles = kDeltaDim / 16;

template <typename Shared>
__device__ Shared& dynamic_shared() {
  extern __shared__ uint4 words[];
  return *reinterpret_cast<Shared*>(words);
}

// To FP16, without overflow.
__device__ inline uint32_t pack_finite(float low, float high) {
  if constexpr (kLevel >= 80) {
    uint32_t pair;
    asm("cvt.rn.satfinite.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
  } else {
    constexpr float kLargest = 65504;
    const auto finite = [](float v) { return fabsf(v) > kLargest ? copysignf(kLargest, v) : v; };
    return pack<float16>(finite(low), finite(high));
  }
}

// Tiles of 16 x 16 in one field of a chunk's records. The second quarter is below the first or
// beside it, which is what an A or a B of `add_product` needs; if transposed, a B or an A.
struct Tiles {
  uint32_t first;
  int record_bytes = kDeltaRecordBytes;

  template <bool kTransposed = false>
  __device__ void load_down(uint32_t (&pairs)[4], int row_tile, int col_tile) const {
    const int lane = lane_index();
    load_matrices<kTransposed>(pairs, at(row_tile, col_tile, lane % 16, lane / 16));
  }

  template <bool kTransposed = false>
  __device__ void load_across(uint32_t (&pairs)[4], int row_tile, int col_tile) const {
    const int lane = lane_index();
    load_matrices<kTransposed>(pairs,
                               at(row_tile, col_tile, lane / 16 * 8 + lane % 8, lane / 8 % 2));
  }

  __device__ uint32_t at(int row_tile, int col_tile, int row, int half) const {
    return first + (row * record_bytes + 16 * half) +
           (16 * row_tile * record_bytes + 32 * col_tile);
  }
};

__device__ inline DeltaKeyRecord* key_records(const ValueHead& head, int row) {
  return head.p.key_records + int64_t{head.key_head} * head.p.record_rows + row;
}

__device__ inline DeltaValueRecord* value_records(const ValueHead& head, int row) {
  return head.p.value_records + int64_t{head.index} * head.p.record_rows + row;
}

}  // namespace warploom::cuda
