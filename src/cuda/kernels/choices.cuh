// The sum of a token's results, which has the same bits wherever it is made.
#pragma once

#include "cuda/kernels/values.cuh"

namespace warploom::cuda {

struct Term {
  const void* values;  // Eight of them, which can be read even if the term does not exist.
  float weight;
  bool exists;
};

// Adds each `term_of(token, choice)` to `sums[token]`, in the order of choice. The loads of kBatch
// choices of all tokens are in flight together.
template <typename T, int kBatch, int kTokens, typename TermOf>
__device__ void sum_choices(Vector (&sums)[kTokens], int top_k, TermOf term_of) {
#pragma unroll 1
  for (int first = 0; first < top_k; first += kBatch) {
    Term terms[kTokens * kBatch];
    uint4 bits[kTokens * kBatch];
#pragma unroll
    for (int i = 0; i < kTokens * kBatch; ++i) {
      terms[i] = term_of(i / kBatch, min(first + i % kBatch, top_k - 1));
      bits[i] = __ldcg(static_cast<const uint4*>(terms[i].values));
    }
#pragma unroll
    for (int i = 0; i < kTokens * kBatch; ++i) {
      const Vector values = Vector::unpacked<T>(bits[i]);
      const bool counts = first + i % kBatch < top_k && terms[i].exists;
#pragma unroll
      for (int j = 0; j < 8; ++j) {
        float& sum = sums[i / kBatch].at[j];
        if (counts) sum = fmaf(values.at[j], terms[i].weight, sum);
      }
    }
  }
}

}  // namespace warploom::cuda
