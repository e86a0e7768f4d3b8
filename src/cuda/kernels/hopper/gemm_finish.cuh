// What follows a product's sums: scales, bias, adapters, activation and the store.
#pragma once

#include "cuda/kernels/activation.cuh"
#include "cuda/kernels/codes.cuh"
#include "cuda/kernels/gemm.h"
#include "cuda/kernels/hopper/wgmma.cuh"
#include "cuda/kernels/low_rank.h"

namespace warploom::cuda {

// As `store_row`, but one block of FP8 from `col` on, where `pair(j)` gives two floats.
template <typename Pair>
__device__ void store_row_codes(const DeviceCodes& codes, int row, int col, bool in_use,
                                Pair pair) {
  constexpr int kGroups = kFloat8Block / 8;
  float2 values[kGroups];
  float largest[2] = {};
#pragma unroll
  for (int j = 0; j < kGroups; ++j) {
    values[j] = pair(j);
    largest[0] = fmaxf(largest[0], fabsf(values[j].x));
    largest[1] = fmaxf(largest[1], fabsf(values[j].y));
  }
  const Quantizer quantize(float8_scale(reduce_lanes<4>(fmaxf(largest[0], largest[1]), Max{})));
  const auto two_groups = [&](int j) {
    return quantize(values[j].x, values[j].y, values[j + 1].x, values[j + 1].y);
  };
  const int quarter = threadIdx.x % 4;
#pragma unroll
  for (int j = 0; j < kGroups; j += 8) {
    const uint4 got =
        transpose_quad({two_groups(j), two_groups(j + 2), two_groups(j + 4), two_groups(j + 6)});
    if (!in_use) continue;
    *reinterpret_cast<uint4*>(codes_at(codes, row, col + 8 * j + 16 * quarter)) = {
        __byte_perm(got.x, got.y, 0x5410), __byte_perm(got.z, got.w, 0x5410),
        __byte_perm(got.x, got.y, 0x7632), __byte_perm(got.z, got.w, 0x7632)};
  }
  if (in_use && quarter == 0) scale_at(codes, row, col) = quantize.scale();
}

// For one warp's 16 rows of one tile. It is made before the sums, so that its scales arrive
// meanwhile.
template <typename T, Scaling kScaling, int kCols, bool kExperts, bool kStagesResults,
          bool kMayAdapt>
class Finish {
 public:
  using Sums = float[kCols / 2];

  // `scales` is this warp's own shared memory: the scales of kCols weight rows, then of its rows.
  // With kStagesResults, it is for those instead.
  // `stack_row` is `weight_row` among the rows of all experts.
  __device__ Finish(const GemmParams& params, int rows, int first_row, int weight_row,
                    int stack_row, uint32_t scales)
      : p_(params),
        rows_(rows),
        first_row_(first_row),
        weight_row_(weight_row),
        stack_row_(stack_row),
        scales_(scales) {
    if (!has_work() || !has_column_scales()) return;
    __syncwarp();  // The previous tile's have been read.
#pragma unroll
    for (int first = 0; first < kCols; first += 128) {
      const int col = first + threadIdx.x % 32 * 4;
      if (col < kCols) start_copy_16(scales + 4 * col, p_.column_scales + stack_row + col);
    }
    if (const int row = threadIdx.x % 32 * 4; kScaling == Scaling::kRows && row < 16) {
      start_copy_16(scales + 4 * (kCols + row), p_.row_scales + first_row + row);
    }
  }

  __device__ bool has_work() const { return first_row_ < rows_ && weight_row_ < p_.weight_rows; }

  // Without any rows, it stores nothing.
  __device__ void operator()(Sums& sums) const {
    if (has_column_scales()) scale(sums);
    if (p_.bias != nullptr) add_bias(sums);
    if (kMayAdapt && p_.changes != nullptr) add_changes(sums);
    if (kExperts && p_.stack.clamps) clamp(sums);
    if (p_.linear != 0) activate(sums);
    if (p_.gated) gate(sums);

    if (p_.output == GemmOutput::kFloat32) {
      store_floats(sums);
    } else if constexpr (kScaling == Scaling::kNone) {
      if (!kStagesResults || !store_staged(sums)) store<T>(sums);
    } else if (kCols == kCodesTileCols && p_.output == GemmOutput::kCodes) {
      if constexpr (kCols == kCodesTileCols) store_as_codes(sums);
    } else if (p_.output == GemmOutput::kFloat16) {
      store<float16>(sums);
    } else {
      store<bfloat16>(sums);
    }
  }

 private:
  // Tested at run time even where it always holds: ptxas otherwise scales the sums into a second
  // set of registers.
  __device__ bool has_column_scales() const {
    return kScaling != Scaling::kNone && p_.column_scales != nullptr;
  }

  __device__ static int pair() { return threadIdx.x % 4 * 2; }
  __device__ int row(int half) const { return first_row_ + threadIdx.x % 32 / 4 + 8 * half; }
  __device__ int first_col() const { return p_.gated ? weight_row_ / 2 : weight_row_; }
  __device__ int cols(int half) const { return row(half) < rows_ ? p_.outputs - first_col() : 0; }

  template <typename Out>
  __device__ Out* out(int half) const {
    return static_cast<Out*>(p_.out) + int64_t{row(half)} * p_.out_stride + first_col();
  }

  __device__ void scale(Sums& sums) const {
    wait_for_copies();
    __syncwarp();
    const float* of_rows = &in_shared<float>(scales_) + kCols + threadIdx.x % 32 / 4;
#pragma unroll
    for (int j = 0; j < kCols / 8; ++j) {
      const float2 of_cols = in_shared<float2>(scales_ + 4 * (8 * j + pair()));
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        sums[4 * j + i] *= i % 2 == 0 ? of_cols.x : of_cols.y;
        if constexpr (kScaling == Scaling::kRows) sums[4 * j + i] *= of_rows[i / 2 * 8];
      }
    }
  }

  __device__ void add_bias(Sums& sums) const {
#pragma unroll
    for (int j = 0; j < kCols / 8; ++j) {
      if (weight_row_ + 8 * j >= p_.weight_rows) continue;
      const float2 bias = *reinterpret_cast<const float2*>(p_.bias + stack_row_ + 8 * j + pair());
#pragma unroll
      for (int i = 0; i < 4; ++i) sums[4 * j + i] += i % 2 == 0 ? bias.x : bias.y;
    }
  }

  // Wide tiles have few registers to load into. Rows past the last read its changes instead.
  __device__ void add_changes(Sums& sums) const {
    constexpr int kUnits = kCols / kChangeCols;
    constexpr int kBatch = kCols == kGemmMaxCols ? kChangeRun : 7;
    const int units = change_units(p_.weight_rows);
    const int first = weight_row_ / kChangeCols;
    const auto add = [&](int half, int unit) {
      const uint2* own = reinterpret_cast<const uint2*>(p_.changes) + threadIdx.x % 4 +
                         4 * (int64_t{max(min(row(half), rows_ - 1), 0)} * units + first);
      const uint2 pairs = __ldcg(own + 4 * unit);
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        const float2 change = unpack<bfloat16>(j == 0 ? pairs.x : pairs.y);
        sums[8 * unit + 4 * j + 2 * half] += change.x;
        sums[8 * unit + 4 * j + 2 * half + 1] += change.y;
      }
    };
#pragma unroll
    for (int unit = 0; unit < kUnits; ++unit) {
      if (unit % kBatch == 0 && first + unit >= units) break;
      add(0, unit);
      add(1, unit);
    }
  }

  __device__ static void clamp(Sums& sums) {
#pragma unroll
    for (int i = 0; i < kCols / 2; ++i) sums[i] = clamped(sums[i], i / 4 % 2 == 1);
  }

  __device__ void activate(Sums& sums) const {
    const auto activate_groups = [&](int parity) {
#pragma unroll
      for (int i = 0; i < kCols / 2; ++i) {
        if (i / 4 % 2 == parity)
          sums[i] = activated<kScaling != Scaling::kNone>(sums[i], p_.linear, p_.cubic);
      }
    };
    activate_groups(0);
    if (!p_.gated) activate_groups(1);
  }

  // The results take the gates' places.
  __device__ static void gate(Sums& sums) {
#pragma unroll
    for (int i = 0; i < kCols / 2; ++i) {
      if (i / 4 % 2 == 0) sums[i] *= sums[i + 4];
    }
  }

  __device__ static float2 gated_pair(const Sums& sums, int half, int j) {
    return {sums[8 * j + 2 * half], sums[8 * j + 2 * half + 1]};
  }

  __device__ void store_floats(const Sums& sums) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int j = 0; j < kCols / 8; ++j) {
        if (8 * j >= cols(half)) continue;
        *reinterpret_cast<float2*>(out<float>(half) + 8 * j + pair()) = {
            sums[4 * j + 2 * half], sums[4 * j + 2 * half + 1]};
      }
    }
  }

  template <typename Out>
  __device__ void store(const Sums& sums) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (p_.gated) {
        store_row<kCols / 16>(out<Out>(half), cols(half), false, [&](int j) {
          const float2 values = gated_pair(sums, half, j);
          return pack<Out>(values.x, values.y);
        });
      } else {
        store_row<kCols / 8>(out<Out>(half), cols(half), p_.adds, [&](int j) {
          return pack<Out>(sums[4 * j + 2 * half], sums[4 * j + 2 * half + 1]);
        });
      }
    }
  }

  // Returns false where the warp's rows or columns end early, as a box would write past them.
  __device__ bool store_staged(const Sums& sums) const {
    if (!p_.stages_results || first_row_ + 16 > rows_ || weight_row_ + kCols > p_.weight_rows) {
      return false;
    }
    const int lane = threadIdx.x % 32;
    const uint32_t own = scales_ + lane % 16 * kGemmChunkBytes + (lane / 16 ^ lane % 8) * 16;
    // `first(j)` is where the sums of the box's column group j begin.
    const auto store_from = [&](int col, auto first) {
      wait_for_boxes();
      __syncwarp();
#pragma unroll
      for (int j = 0; j < kStagedCols / 8; j += 2) {
        const auto pair_at = [&](int i) { return pack<T>(sums[i], sums[i + 1]); };
        store_matrices((own ^ j % 8 * 16) + j / 8 * 16 * kGemmChunkBytes,
                       {pair_at(first(j)), pair_at(first(j) + 2), pair_at(first(j + 1)),
                        pair_at(first(j + 1) + 2)});
      }
      publish_shared();
      __syncwarp();
      if (elect_one())
        store_box(p_.staged_out, {0, first_row_, 2 * col / kGemmChunkBytes}, scales_);
    };
    if constexpr (kStagesResults) {
      if (p_.gated) {
        store_from(first_col(), [](int j) { return 8 * j; });
      } else {
        store_from(first_col(), [](int j) { return 4 * j; });
        store_from(first_col() + kStagedCols, [](int j) { return kStagedCols / 2 + 4 * j; });
      }
    }
    return true;
  }

  // Weight rows past the last are zeros, so they fill the last block with zeros.
  __device__ void store_as_codes(const Sums& sums) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      store_row_codes(p_.codes, row(half), first_col(), row(half) < rows_,
                      [&](int j) { return gated_pair(sums, half, j); });
    }
  }

  const GemmParams& p_;
  int rows_;
  int first_row_;
  int weight_row_;
  int stack_row_;
  uint32_t scales_;
};

}  // namespace warploom::cuda
