// The product of portable/gemm.h. The files gemm*.cu compile it.
#pragma once

#include "cuda/kernels/portable/feed.cuh"
#include "cuda/kernels/portable/gemm_operands.cuh"
#include "cuda/kernels/transposed_finish.cuh"

namespace warploom::cuda::portable {

// T is the type of the results, and of x unless that is in 8 bits.
template <typename T, Tile kTile>
class Gemm {
 public:
  __device__ Gemm(const Params& params, uint32_t ring)
      : p_(params), ring_(ring), count_(load_past_l1(params.rows)), index_(blockIdx.x) {}

  // A tile's first stages arrive while the tile before is finished.
  __device__ void run() {
    for (bool has_tile = begin_tile(); has_tile;) {
      Sum sums[kGroups][kSums] = {};
      sum_tile(sums);
      const Place done = place_;
      index_ += gridDim.x;
      has_tile = begin_tile();
      if (multiplies()) finish(done, sums);
    }
  }

 private:
  static constexpr bool kIsInt8 = kTile.format == Format::kInt8;
  static constexpr bool kHasScales = kTile.has_scales();
  static constexpr int kSteps = kTile.steps;
  static constexpr int kStages = kTile.stages_at(kLevel);
  static constexpr int kStageBytes = kTile.stage_bytes();
  static constexpr int kWeightsAt = kTile.x_bytes();
  static constexpr int kScalesAt = kWeightsAt + kTile.weight_bytes();
  static constexpr int kWarps = kTile.multiplying_warps();
  static constexpr int kGroups = kTile.warp_rows / 16;
  static constexpr int kSums = kTile.warp_tokens / 2;  // Of each group.

  using Operand =
      std::conditional_t<kIsInt8, int8_t,
                         std::conditional_t<kTile.format == Format::kFloat8, Float8, T>>;
  using Sum = std::conditional_t<kIsInt8, int, float>;
  using X = Inputs<kTile>;
  using Weights = std::conditional_t<kHasScales || kTile.format == Format::kPlain,
                                     RowWeights<T, kTile>, RunWeights<T, kTile>>;
  using Copies = Feed<X::kCopies + Weights::kCopies + (kHasScales ? 1 : 0)>;

  // A step's operands, which are fetched while the step before is multiplied.
  struct Operands {
    typename Weights::Fetched weights[kGroups];
    typename X::Fetched x;
  };

  __device__ bool multiplies() const { return 32 * kWarps == kTile.threads() || warp_ < kWarps; }
  __device__ int first_group() const { return warp_ % (kTile.rows / kTile.warp_rows) * kGroups; }
  __device__ int first_token() const {
    return warp_ / (kTile.rows / kTile.warp_rows) * kTile.warp_tokens;
  }

  // Finds the block's next tile that has rows, if there is one.
  __device__ bool find_tile() {
    const Span* spans = p_.stack.spans;
    const int down = spans != nullptr ? count_ * p_.span_tiles : ceil_div(count_, +kTile.tokens);
    const int across = ceil_div(p_.weight_rows, +kTile.rows);
    const int band = spans != nullptr ? p_.span_tiles : kBandRows / kTile.tokens;
    for (; index_ < down * across; index_ += gridDim.x) {
      const auto [edge, over, along] = place_in_strips(index_, down, across, band);
      place_ = {over * kTile.tokens, count_, along * kTile.rows, along * kTile.rows};
      if (spans == nullptr) return true;
      const auto [expert, first_row, end_row, unused] =
          load_past_l1(reinterpret_cast<const int4*>(spans + edge / band));
      place_.row = first_row + (over - edge) * kTile.tokens;
      place_.end_row = end_row;
      place_.stack_row += expert * p_.stack.expert_rows;
      if (place_.row < end_row) return true;
    }
    return false;
  }

  // The stage that begins with `step`. Past the last, it is all zeros.
  __device__ auto batch(uint32_t to, int step) const {
    return [this, to, step](auto copy) {
      const auto from = [&](int first) {
        return [&copy, first](int i, auto... unit) { copy(first + i, unit...); };
      };
      weights_.copy(p_, to + kWeightsAt, step, from(0));
      x_.copy(to, step, from(Weights::kCopies));
      if constexpr (kHasScales) {
        ChunkScales<kTile>::copy(p_, place_, to + kScalesAt, step,
                                 from(Weights::kCopies + X::kCopies));
      }
    };
  }

  __device__ bool begin_tile() {
    if constexpr (Copies::kIsAsynchronous) wait_for_copies();
    if (!find_tile()) {
      let_next_kernel_start();
      return false;
    }
    x_ = X(p_, place_);
    weights_ = Weights(p_, place_);
    __syncthreads();
    if constexpr (Copies::kIsAsynchronous) {
#pragma unroll 1
      for (int i = 0; i < kStages; ++i) feed_.start(batch(ring_ + i * kStageBytes, i * kSteps));
    }
    return true;
  }

  // With few tokens, the one stage that registers hold is too little in flight.
  __device__ void prefetch_weights(int step) const {
    weights_.copy(p_, 0, step, [](int, uint32_t, const void* from, bool exists) {
      if (exists) prefetch(from);
    });
  }

  // Waits for the stage at `next`, which begins with `step`, and refills the one that was `read`.
  // ptxas moves no read of shared memory ahead of a copy, so the first come in between.
  template <typename Fetch>
  __device__ void turn_ring(uint32_t read, uint32_t next, int step, Fetch fetch_first) {
    feed_.template land<kStages - 2>(batch(next, step));
    const auto refill = [&] { feed_.start(batch(read, step + (kStages - 1) * kSteps)); };
    if constexpr (!Copies::kIsAsynchronous) {
      refill();  // Past the barrier, ptxas would put these loads off.
      if constexpr (kTile.tokens <= 32) prefetch_weights(step + 3 * kSteps);
    }
    __syncthreads();
    fetch_first();
    if constexpr (Copies::kIsAsynchronous) refill();
  }

  __device__ void fetch(Operands& operands, uint32_t stage, int step) const {
#pragma unroll
    for (int i = 0; i < kGroups; ++i) {
      operands.weights[i] = Weights::fetch(stage + kWeightsAt, first_group(), i, step);
    }
    X::fetch(stage, first_token(), step, operands.x);
  }

  __device__ static void multiply(const Operands& operands, int step, Sum (&sums)[kGroups][kSums]) {
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      uint32_t a[4];
      Weights::unfold(operands.weights[group], step, a);
#pragma unroll
      for (int i = 0; i < kProductParts * kSums; i += 4) {
        // Back and forth, which reuses an operand.
        const int at = group % 2 == 0 ? i % kSums : kSums - 4 - i % kSums;
        add_part<Operand>(reinterpret_cast<Sum(&)[4]>(sums[group][at]), a, operands.x + at / 2,
                          i / kSums);
      }
    }
  }

  // A stage's last step is fetched before the ring turns, and multiplied after it.
  __device__ void sum_tile(Sum (&sums)[kGroups][kSums]) {
    if constexpr (Copies::kIsAsynchronous) {
      feed_.template land<kStages - 1>(batch(ring_, 0));
      __syncthreads();
    } else {
      feed_.start(batch(ring_, 0));
      if constexpr (kTile.tokens <= 32) prefetch_weights(kSteps), prefetch_weights(2 * kSteps);
      turn_ring(ring_ + kStageBytes, ring_, 0, [] {});
    }
    Operands operands[2];
    Sum chunk_sums[kGroups][kSums];
    ChunkScales<kTile> scales;
    uint32_t stage = ring_;
    const auto turn = [&](int step, auto fetch_first) {
      const uint32_t read = stage;
      stage = stage + kStageBytes == ring_ + kStages * kStageBytes ? ring_ : stage + kStageBytes;
      turn_ring(read, stage, step, fetch_first);
    };
    const int steps = p_.chunks * kChunkSteps;
    if (!multiplies()) {
#pragma unroll 1
      for (int first = 0; first < steps; first += kSteps) turn(first + kSteps, [] {});
      return;
    }
    fetch(operands[0], stage, 0);
#pragma unroll 1
    for (int first = 0; first < steps; first += kSteps) {
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        if constexpr (kHasScales) {
          if (step % kChunkSteps == 0) {
            scales.fetch(p_, stage + kScalesAt, 16 * first_group(), first_token(),
                         step / kChunkSteps);
            for_each_sum([&](int group, int i) { chunk_sums[group][i] = 0; });
          }
        }
        const auto fetch_next = [&] { fetch(operands[1 - step % 2], stage, (step + 1) % kSteps); };
        step < kSteps - 1 ? fetch_next() : turn(first + kSteps, fetch_next);
        multiply(operands[step % 2], step, kHasScales ? chunk_sums : sums);
        if constexpr (kHasScales) {
          if (step % kChunkSteps != kChunkSteps - 1) continue;
          for_each_sum([&](int group, int i) {
            sums[group][i] = fmaf(chunk_sums[group][i], scales[i], sums[group][i]);
          });
        }
      }
    }
  }

  template <typename Visit>
  __device__ static void for_each_sum(Visit visit) {
#pragma unroll
    for (int i = 0; i < kGroups * kSums; ++i) visit(i / kSums, i % kSums);
  }

  // One copy of the code serves all groups, which move up in turn.
  __device__ void finish(Place place, Sum (&sums)[kGroups][kSums]) const {
    const int row = place.row + first_token();
    if (row >= place.end_row) return;
#pragma unroll 1
    for (int group = 0; group < kGroups; ++group) {
      const int own = 16 * (first_group() + group);
      const TransposedFinish<T, kTile.warp_tokens> finish(
          p_, row, place.end_row, place.weight_row + own, place.stack_row + own);
      if (!finish.has_work()) return;
      float values[kSums];
#pragma unroll
      for (int i = 0; i < kSums; ++i) values[i] = static_cast<float>(sums[0][i]);
      for_each_sum([&](int to, int i) { sums[to][i] = sums[min(to + 1, kGroups - 1)][i]; });
      if (kIsInt8) finish.scale(int8_scales(p_, place.stack_row + own), p_.row_scales, values);
      if (kHasScales && p_.column_scales != nullptr) {
        finish.scale(p_.column_scales + place.stack_row + own, p_.row_scales, values);
      }
      finish(values);
    }
  }

  const Params& p_;
  uint32_t ring_;
  int count_;  // Of rows, or of spans.
  int index_;  // Of the tile.
  int warp_ = warp_index();

  Place place_;
  X x_;
  Weights weights_;
  Copies feed_;
};

template <typename T, Tile kTile>
__device__ void run_gemm(const Params& params) {
  if constexpr (kTile.exists_at(kLevel)) {
    extern __shared__ __align__(128) char ring[];
    wait_for_previous_kernel();
    Gemm<T, kTile>(params, warp_uniform(shared_address(ring))).run();
  }
}

#define WL_PORTABLE_GEMM(T, name, format, rows, tokens, warp_rows, warp_tokens, steps, stages) \
  extern "C" __global__ __launch_bounds__(                                                     \
      (Tile{format, rows, tokens, warp_rows, warp_tokens, steps, stages}.threads()),           \
      (Tile{format, rows, tokens, warp_rows, warp_tokens, steps, stages}.resident_blocks(      \
          kLevel))) void                                                                       \
      gemm_##name##_##rows##_##tokens##_##steps##_##stages##_##T(                              \
          const __grid_constant__ Params params) {                                             \
    run_gemm<T, Tile{format, rows, tokens, warp_rows, warp_tokens, steps, stages}>(params);    \
  }
// For each dtype. `name` is that of the Quantization.
#define WL_PORTABLE_GEMMS(...) WARPLOOM_TENSOR_DTYPES(WL_PORTABLE_GEMM, __VA_ARGS__)

}  // namespace warploom::cuda::portable
