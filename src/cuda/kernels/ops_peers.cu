#include "cuda/kernels/numbers.cuh"
#include "cuda/kernels/ops_peers.h"

namespace warploom::cuda {
namespace {

template <typename V>
__device__ V read(const ChoiceTable& table, int token, int choice) {
  return read<V>(table.row, choice, token * table.row_stride);
}

// -1 unless it is below `count`.
__device__ int read_index(const ChoiceTable& table, int token, int choice, int count) {
  const auto index = read<int64_t>(table, token, choice);
  return index >= 0 && index < count ? static_cast<int>(index) : -1;
}

__device__ void choose_ranks(const TakeChoicesParams& p, int* counts) {
  const int ranks = p.shape.experts;
  for (int first = 0; first < p.fixed_rows; first += kOpsThreads) {
    const int token = first + threadIdx.x;
    unsigned chosen = 0;
    for (int i = 0; token < p.fixed_rows && i < p.given.top_k; ++i) {
      const int expert = read_index(p.indices, token, i, p.given.experts);
      if (expert >= 0) chosen |= 1U << holder_of(expert, p.given.experts, ranks);
    }
    for (int rank = 0; rank < ranks; ++rank) {
      const int goes = (chosen >> rank) % 2, before = counts[rank];
      int total;
      const int order = before + scan_block(goes, total) - goes;
      if (token < p.fixed_rows) {
        p.choices[token * ranks + rank] = {static_cast<int16_t>(goes != 0 ? rank : -1), 0, order};
      }
      if (threadIdx.x == 0) counts[rank] += total;
      __syncthreads();
    }
  }
}

__device__ void choose_experts(const TakeChoicesParams& p, int* counts) {
  const int top_k = p.shape.top_k;
  for (int at = threadIdx.x; at < p.fixed_rows * top_k; at += kOpsThreads) {
    const int expert = read_index(p.indices, at / top_k, at % top_k, p.shape.experts);
    const int order = expert >= 0 ? atomicAdd(counts + expert, 1) : 0;
    p.choices[at] = {static_cast<int16_t>(order < p.most_rows ? expert : -1), 0, order};
  }
}

}  // namespace

extern "C" __global__ __launch_bounds__(kOpsThreads) void take_choices(
    const __grid_constant__ TakeChoicesParams p) {
  __shared__ int counts[kMaxExperts];
  static_assert(kMaxExperts <= kOpsThreads);
  if (threadIdx.x < kMaxExperts) counts[threadIdx.x] = 0;
  __syncthreads();
  p.by_ranks ? choose_ranks(p, counts) : choose_experts(p, counts);
  __syncthreads();
  if (threadIdx.x < p.shape.experts) p.counts[threadIdx.x] = min(counts[threadIdx.x], p.most_rows);
}

extern "C" __global__ __launch_bounds__(kSendThreads) void send_words(
    const __grid_constant__ SendWordsParams p) {
  const unsigned at = blockIdx.x * kSendThreads + threadIdx.x;
  const int index = at / (1 + p.width), word = at % (1 + p.width);
  if (index >= p.fixed_rows * p.shape.top_k) return;
  const Choice choice = p.choices[index];
  if (choice.place < 0) return;
  p.to[choice.holder][int64_t{choice.place} * (1 + p.width) + word] =
      word == 0 ? index * p.members + p.index : p.words[index / p.shape.top_k * p.width + word - 1];
}

extern "C" __global__ __launch_bounds__(kSendThreads) void send_back(
    const __grid_constant__ SendBackParams p) {
  const int top_k = p.shape.top_k;
  for (int at = blockIdx.x * kSendThreads + threadIdx.x; at < p.fixed_rows * top_k;
       at += gridDim.x * kSendThreads) {
    Choice& choice = p.choices[at];
    choice.holder = 0;
    choice.place = choice.expert >= 0 ? at : -1;
    choice.weight = read<float>(p.weights, at / top_k, at % top_k);
  }
  const int expert = blockIdx.x % p.experts;
  const int count = min(p.held_counts[expert], p.expert_room);
  for (int i = blockIdx.x / p.experts; i < count; i += gridDim.x / p.experts) {
    const int64_t row = expert * p.expert_room + i;
    const int origin = p.origins[row * p.origin_stride];
    if (origin < 0 || origin / p.members >= p.inbox_rows) continue;  // The caller has the counts.
    const uint4* __restrict__ from = static_cast<const uint4*>(p.routed) + row * p.row_words;
    uint4* __restrict__ to =
        static_cast<uint4*>(p.to[origin % p.members]) + int64_t{origin / p.members} * p.row_words;
#pragma unroll 4
    for (int word = threadIdx.x; word < p.row_words; word += kSendThreads) to[word] = from[word];
  }
}

extern "C" __global__ __launch_bounds__(kSendThreads) void list_places(
    const __grid_constant__ ListPlacesParams p) {
  const int token = blockIdx.x * kSendThreads + threadIdx.x;
  if (token >= p.tokens) return;
  int first = p.rows;
  for (int i = 0; i < p.manifest.top_k; ++i) {
    const int place = read_index(p.places, token, i, p.rows);
    p.manifest.choices[token * p.manifest.top_k + i] = {place, read<float>(p.weights, token, i)};
    if (place >= 0) first = min(first, place);
  }
  if (first < p.rows) p.manifest.firsts[first] = token;
}

}  // namespace warploom::cuda
