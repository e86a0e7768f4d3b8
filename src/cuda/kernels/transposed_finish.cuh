// What follows a product's sums: scales, bias, adapters, activation and the store. A warp has 16
// weight rows as the rows of the tensor cores' result, and tokens as its columns.
#pragma once

#include "cuda/kernels/activation.cuh"
#include "cuda/kernels/integer_gemm.h"
#include "cuda/kernels/low_rank.h"

namespace warploom::cuda {

// Of a warp's 8 by 8 values of 16 bits.
__device__ inline uint32_t transpose_pairs(uint32_t pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

// From this one among the weight rows of all experts.
__device__ inline const float* int8_scales(const IntegerGemmParams& p, int stack_row) {
  const std::byte* end = p.runs + (stack_row / kRunRows + int64_t{1}) * p.run_bytes;
  return reinterpret_cast<const float*>(end - IntegerLayout::kScaleBytes) + stack_row % kRunRows;
}

template <typename T, int kTokens>
class TransposedFinish {
 public:
  using Sums = float[kTokens / 2];

  // `stack_row` is `weight_row` among the rows of all experts.
  __device__ TransposedFinish(const GemmParams& params, int first_row, int end_row, int weight_row,
                              int stack_row)
      : p_(params),
        first_row_(first_row),
        end_row_(end_row),
        weight_row_(weight_row),
        stack_row_(stack_row) {}

  __device__ bool has_work() const { return weight_row_ < p_.weight_rows; }

  // `of_rows` has the warp's 16 weight rows, and `of_tokens`, unless it is null, all tokens.
  __device__ void scale(const float* of_rows, const float* of_tokens, Sums& sums) const {
    const float of_weights[2] = {of_rows[threadIdx.x % 32 / 4], of_rows[threadIdx.x % 32 / 4 + 8]};
#pragma unroll
    for (int i = 0; i < kTokens / 2; i += 4) {
      const int first = min(token(i), (end_row_ - 1) & ~1);
      const float2 of_x = of_tokens != nullptr
                              ? __ldcg(reinterpret_cast<const float2*>(of_tokens + first))
                              : float2{1, 1};
#pragma unroll
      for (int j = 0; j < 4; ++j) sums[i + j] *= of_weights[j / 2] * (j % 2 == 0 ? of_x.x : of_x.y);
    }
  }

  __device__ void operator()(Sums& sums) const {
    if (p_.bias != nullptr) {
      const float* own = p_.bias + stack_row_ + threadIdx.x % 32 / 4;
      const float biases[2] = {own[0], own[8]};
      for_each(sums, [&](int i, float& sum) { sum += biases[is_lower(i)]; });
    }
    if (p_.changes != nullptr) add_changes(sums);
    if (p_.stack.clamps) for_each(sums, [](int i, float& sum) { sum = clamped(sum, is_lower(i)); });
    const auto activate = [&](bool lower) {
      for_each(sums, [&](int i, float& sum) {
        if (is_lower(i) == lower) sum = activated<false>(sum, p_.linear, p_.cubic);
      });
    };
    if (p_.linear != 0) activate(false);
    if (p_.linear != 0 && !p_.gated) activate(true);

    if (p_.output == GemmOutput::kFloat32) return store_floats(sums);
    if (p_.gated) {
      store<1>([&](int i) { return pack<T>(sums[i] * sums[i + 2], sums[i + 1] * sums[i + 3]); });
    } else {
      store<2>([&](int i) { return pack<T>(sums[i], sums[i + 1]); });
    }
  }

 private:
  __device__ static constexpr bool is_lower(int i) { return i / 2 % 2 == 1; }
  __device__ int token(int i) const { return first_row_ + i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2; }

  template <typename Visit>
  __device__ static void for_each(Sums& sums, Visit visit) {
#pragma unroll
    for (int i = 0; i < kTokens / 2; ++i) visit(i, sums[i]);
  }

  // A word of `changes` has a pair of weight rows, and its neighbour the pair 8 below.
  __device__ void add_changes(Sums& sums) const {
    const int lane = threadIdx.x % 32;
    const int units = change_units(p_.weight_rows);
    const uint2* own = reinterpret_cast<const uint2*>(p_.changes) + lane / 8 + weight_row_ / 4;
#pragma unroll
    for (int i = 0; i < kTokens / 2; i += 4) {
      if (i % 16 == 0 && first_row_ + 2 * i >= end_row_) break;
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        const uint2 pairs = __ldcg(own + int64_t{min(token(i + j), end_row_ - 1)} * units * 4);
        const int shift = lane / 4 % 2 * 16;
        sums[i + j] += unpack<bfloat16>(pairs.x >> shift).x;
        sums[i + j + 2] += unpack<bfloat16>(pairs.y >> shift).x;
      }
    }
  }

  __device__ void store_floats(Sums& sums) const {
    const int col = weight_row_ + threadIdx.x % 32 / 4;
    for_each(sums, [&](int i, float sum) {
      if (token(i) >= end_row_ || col + 8 * is_lower(i) >= p_.outputs) return;
      static_cast<float*>(p_.out)[int64_t{token(i)} * p_.out_stride + col + 8 * is_lower(i)] = sum;
    });
  }

  // The warp has kGroups times 8 outputs. `pair(i)` is the result from sums i and i + 1. Each
  // thread ends up with 8 outputs of one token.
  template <int kGroups, typename Pair>
  __device__ void store(Pair pair) const {
    constexpr int kBlocks = kTokens / 8 * kGroups;  // Of 8 tokens by 8 outputs.
    const int quarter = threadIdx.x % 4;
    const int col = weight_row_ * kGroups / 2 + quarter % kGroups * 8;
    const int first = first_row_ + quarter / kGroups * 8 + threadIdx.x % 32 / 4;
    const int end = col < p_.outputs ? min(end_row_, first_row_ + kTokens) : 0;
    T* to = static_cast<T*>(p_.out) + int64_t{first} * p_.out_stride + col;
    const auto block = [&](int i) {
      return i < kBlocks ? transpose_pairs(pair(i * 4 / kGroups)) : 0;
    };
    const auto exists = [&](int i) { return first + i / kGroups * 8 < end; };
    // Where memory cannot add for us, all loads go before the first store.
    [[maybe_unused]] uint4 before[ceil_div(kBlocks, 4)];
    if constexpr (kLevel < 90) {
#pragma unroll
      for (int i = 0; i < kBlocks; i += 4) {
        const auto* from = reinterpret_cast<const uint4*>(to + i / kGroups * 8 * p_.out_stride);
        before[i / 4] = exists(i) && p_.adds ? __ldcg(from) : uint4{};
      }
    }
#pragma unroll
    for (int i = 0; i < kBlocks; i += 4, to += 32 / kGroups * p_.out_stride) {
      uint4 bits = transpose_quad({block(i), block(i + 1), block(i + 2), block(i + 3)});
      if constexpr (kLevel >= 90) {
        if (exists(i) && p_.adds) add_packed(to, bits);
      } else if (p_.adds) {
        Vector sum = Vector::unpacked<T>(bits);
        sum += Vector::unpacked<T>(before[i / 4]);
        bits = sum.packed<T>();
      }
      if (exists(i) && (kLevel < 90 || !p_.adds)) *reinterpret_cast<uint4*>(to) = bits;
    }
  }

  const GemmParams& p_;
  int first_row_;
  int end_row_;
  int weight_row_;
  int stack_row_;
};

}  // namespace warploom::cuda
