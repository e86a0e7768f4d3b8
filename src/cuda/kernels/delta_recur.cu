// The recurrent form of the delta rule, all in FP32.
//
// Work:   a block takes one value head of one sequence, and holds its matrix in registers. Rows go
//         in batches through three phases: convolutions and gates, updates, and gated norms.
// Order:  every row takes the same operations, wherever it is in a batch or a step.
// Hazard: no other kernel of the step writes the state that a sequence starts from, so it is loaded
//         before the wait. But after chunks it is delta_scan's, which leaves it in `kept`.
#include "cuda/kernels/delta.cuh"

namespace warploom::cuda {
namespace {

constexpr int kBatchRows = kDeltaThreads / 32;

struct alignas(16) Token {
  float parts[3][kDeltaDim];  // q, k and v
  float result[kDeltaDim];    // S^T q
  uint2 z[32];
  float decay;
  float rate;
};

// Steps 3 and 4, and S^T q, for one slice.
__device__ void update(StateSlice& state, Token& token, int slice) {
  const int value = 16 * slice + lane_index() / 4;
  const auto* q = reinterpret_cast<const float2*>(token.parts[kQuery]) + lane_index() % 4;
  const auto* k = reinterpret_cast<const float2*>(token.parts[kKey]) + lane_index() % 4;
  const auto add_products = [](float (&sums)[4], const float (&tile)[4], float2 pair) {
#pragma unroll
    for (int i = 0; i < 4; ++i) sums[i] = fmaf(tile[i], i % 2 == 0 ? pair.x : pair.y, sums[i]);
  };

  float recalled[4] = {};
#pragma unroll
  for (int j = 0; j < StateSlice::kTiles; ++j) add_products(recalled, state.at[j], k[4 * j]);
  const float decay = token.decay;
  float deltas[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float sum = reduce_lanes<4>(recalled[2 * half] + recalled[2 * half + 1], Sum{});
    deltas[half] = fmaf(-decay, sum, token.parts[kValue][value + 8 * half]) * token.rate;
  }
  __syncwarp();  // Makes the compiler read k again, for which there are no registers.

  float results[4] = {};
#pragma unroll
  for (int j = 0; j < StateSlice::kTiles; ++j) {
    const float2 pair = k[4 * j];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      state.at[j][i] = fmaf(deltas[i / 2], i % 2 == 0 ? pair.x : pair.y, state.at[j][i] * decay);
    }
    add_products(results, state.at[j], q[4 * j]);
  }
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float sum = reduce_lanes<4>(results[2 * half] + results[2 * half + 1], Sum{});
    if (lane_index() % 4 == 0) token.result[value + 8 * half] = sum * kQueryScale;
  }
}

// Both saves, with rows that count from the first recurrent one. None has zero rows.
struct Saves {
  StateUse::Save both[2];

  template <typename Save>
  __device__ void after(int rows, Save save) const {
#pragma unroll 1
    for (int i = 0; i < 2; ++i) {
      if (both[i].rows == rows && both[i].state != kNoState) save(both[i].state);
    }
  }
};

template <typename T>
__device__ void recur(const DeltaParams& p) {
  __shared__ Token tokens[kBatchRows];
  __shared__ float4 norm_weight[32];
  __shared__ Saves saves;
  let_next_kernel_start();
  const RecurrentStep& step = p.step->recurrent;
  const int warp = warp_index();
  const int lane = lane_index();
  const int part = warp % 4;  // Two warps have each, and take its rows in turn.
  if (warp == kGate) norm_weight[lane] = reinterpret_cast<const float4*>(p.layer.norm_weight)[lane];

  for (int item = blockIdx.x; item < step.sequence_count * p.shape.value_heads; item += gridDim.x) {
    const StepSequence& sequence = step.sequences[item / p.shape.value_heads];
    const StateUse& use = step.states[item / p.shape.value_heads];
    const int chunked = chunked_rows(sequence);
    const int first_row = sequence.first_row + chunked;
    const int rows = sequence.rows - chunked;
    if (rows == 0) continue;
    const ValueHead head(p, item % p.shape.value_heads);
    const StateId from = chunked > 0 ? use.kept.state : use.from;
    if (threadIdx.x == 0) {
      saves = {{{use.kept.state, use.kept.rows - chunked},
                {use.snapshot.state, use.snapshot.rows - chunked}}};
    }

    if (chunked > 0) wait_for_previous_kernel();
    const Taps taps(head, part);
    const Gates gates(head);
    const InputRun run(head, part, first_row, part == kGate ? kNoState : from);
    StateSlice state;
    state.load(head, from, warp);
    wait_for_previous_kernel();

    for (int done = 0; done < rows; done += kBatchRows) {
      const int count = min(kBatchRows, rows - done);
#pragma unroll 1
      for (int i = warp / 4; i < count; i += 2) {
        const int row = done + i;
        if (part == kGate) {
          const uint2 z = run.at(row);
          const float2 pair = gates.of_row<T>(head, first_row + row);
          tokens[i].z[lane] = z;
          if (lane == 0) {
            tokens[i].decay = exp2f(pair.x);
            tokens[i].rate = pair.y;
          }
        } else {
          const uint2 inputs[] = {run.at(row - 3), run.at(row - 2), run.at(row - 1), run.at(row)};
          const float4 x = taps.convolve<T>(inputs);
          reinterpret_cast<float4*>(tokens[i].parts[part])[lane] =
              part == kValue ? x : with_unit_length(x);
        }
      }
      __syncthreads();  // Also: every warp has read its window, which a save may overwrite.

#pragma unroll 1
      for (int i = 0; i < count; ++i) {
        update(state, tokens[i], warp);
        saves.after(done + i + 1, [&](StateId to) {
          if (warp < kGate) run.save(done + i + 1, head.window(to, part));
          state.store(head, to, warp);
        });
      }
      __syncthreads();

      if (warp < count) {
        const Token& token = tokens[warp];
        reinterpret_cast<uint2*>(head.out(first_row + done + warp))[lane] =
            gated_norm<T>(reinterpret_cast<const float4*>(token.result)[lane], token.z[lane],
                          norm_weight[lane], p.layer.epsilon);
      }
      __syncthreads();
    }
  }
  end_without_work();
}

}  // namespace

#define WL_DELTA_RECUR(T)                                                                      \
  extern "C" __global__ __launch_bounds__(                                                     \
      kDeltaThreads,                                                                           \
      kDeltaResidentBlocks) void delta_recur_##T(const __grid_constant__ DeltaParams params) { \
    recur<T>(params);                                                                          \
  }
WL_DELTA_RECUR(float16)
WL_DELTA_RECUR(bfloat16)

}  // namespace warploom::cuda
