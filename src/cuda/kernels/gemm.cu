#include "base/math.h"
#include "cuda/kernels/gemm.h"
#include "cuda/kernels/wgmma.cuh"

namespace warploom::cuda {
namespace {

template <typename T, int kWarpgroups, int kCols, int kChunks>
class Gemm {
 public:
  __device__ static void run(const GemmParams& params) {
    __shared__ Barrier barriers[2 * kGemmMaxStages];
    extern __shared__ char ring[];
    Gemm(params, barriers, round_up(shared_address(ring), 1024U)).run();
  }

 private:
  static constexpr int kRows = 64 * kWarpgroups;
  static constexpr int kWeightChunkBytes = kCols * kGemmChunkBytes;
  // Tiles that run together cover this many rows, and so about as many weight rows: that shape
  // reads the fewest bytes past L2.
  static constexpr int kBandRows = 2048;

  struct Tile {
    int row;
    int weight_row;
  };

  __device__ Gemm(const GemmParams& params, Barrier* barriers, uint32_t ring)
      : p_(params),
        full_(barriers),
        empty_(barriers + kGemmMaxStages),
        ring_(ring),
        rows_(*params.rows),
        cluster_(params.x_sharers * params.weight_sharers),
        x_chunk_bytes_(params.x_rows * kGemmChunkBytes),
        steps_(ceil_div(params.inputs, kChunks * kGemmChunk)) {}

  __device__ void run() {
    let_next_kernel_start();
    const bool producer = warp_index() == 4 * kWarpgroups;
    const int lane = threadIdx.x % 32;
    if (producer && lane < p_.stages) {
      prefetch_map(lane == 0 ? p_.weight : p_.x);
      full_[lane].init(1);
      empty_[lane].init(4 * kWarpgroups * cluster_);
      Barrier::publish();
    }
    __syncthreads();
    if (cluster_ > 1) sync_cluster();

    if (!producer) {
      consume();
    } else if (lane == 0) {
      produce();
    }
  }

  // A cluster's blocks always have the same number of tiles; some may lie past the edge.
  template <typename Visit>
  __device__ void for_each_tile(Visit visit) const {
    const int rank = blockIdx.x % cluster_;
    const int down = ceil_div(rows_, kRows * p_.weight_sharers);
    const int across = ceil_div(p_.weight_rows, kCols * p_.x_sharers);
    const int band = kBandRows / (kRows * p_.weight_sharers);
    for (int index = blockIdx.x / cluster_; index < down * across; index += gridDim.x / cluster_) {
      const int top = index / (band * across) * band;
      const int height = min(band, down - top);
      const int within = index - top * across;
      visit(Tile{((top + within % height) * p_.weight_sharers + rank % p_.weight_sharers) * kRows,
                 (within / height * p_.x_sharers + rank % p_.x_sharers) * kCols});
    }
  }

  // A stage holds its chunks of x, then its chunks of weights.
  __device__ int stage_bytes() const { return kChunks * (x_chunk_bytes_ + kWeightChunkBytes); }
  __device__ uint32_t x_at(int stage) const { return ring_ + stage * stage_bytes(); }
  __device__ uint32_t weights_at(int stage) const { return x_at(stage) + kChunks * x_chunk_bytes_; }

  // This block's slice of one operand, which it loads for all who share it.
  struct Loader {
    const CUtensorMap& map;
    int sharers;
    int chunk_bytes;
    int first_row;
    uint64_t policy;

    __device__ Loader(const CUtensorMap& operand, int rows, int blocks, bool read_once)
        : map(operand),
          sharers(blocks),
          chunk_bytes(rows * kGemmChunkBytes),
          first_row(blockIdx.x % blocks * (rows / blocks)),
          policy(l2_policy(read_once)) {}

    __device__ void load(uint32_t to, int row, int step, const Barrier& full) const {
#pragma unroll
      for (int chunk = 0; chunk < kChunks; ++chunk) {
        copy_box(to + chunk * chunk_bytes + first_row * kGemmChunkBytes, map,
                 (step * kChunks + chunk) * kGemmChunk, row + first_row, full, policy, sharers);
      }
    }
  };

  __device__ void produce() const {
    const Loader x(p_.x, p_.x_rows, p_.x_sharers, false);
    const Loader weights(p_.weight, kCols, p_.weight_sharers, p_.stream_weights);
    RingCursor ring;
    bool waited = false;
    for_each_tile([&](Tile tile) {
      int step = 0;
      if (!waited) {
        // Weights never change, so they fill the ring while the kernel ahead still runs.
        const int early = min(p_.stages, steps_);
        for (int stage = 0; stage < early; ++stage) {
          full_[stage].arrive_expecting(stage_bytes());
          weights.load(weights_at(stage), tile.weight_row, stage, full_[stage]);
        }
        wait_for_previous_kernel();
        waited = true;
        for (; step < early; ++step, ring.advance(p_.stages)) {
          x.load(x_at(step), tile.row, step, full_[step]);
        }
      }
      for (; step < steps_; ++step, ring.advance(p_.stages)) {
        empty_[ring.stage].wait(ring.lap ^ 1);
        full_[ring.stage].arrive_expecting(stage_bytes());
        weights.load(weights_at(ring.stage), tile.weight_row, step, full_[ring.stage]);
        x.load(x_at(ring.stage), tile.row, step, full_[ring.stage]);
      }
    });
    if (!waited && blockIdx.x == 0) wait_for_previous_kernel();
    // Other blocks arrive on this one's barriers, so it must outlive their last arrivals.
    for (int i = 0; cluster_ > 1 && i < p_.stages; ++i, ring.advance(p_.stages)) {
      empty_[ring.stage].wait(ring.lap ^ 1);
    }
  }

  __device__ void release(int stage) const {
    const int lane = threadIdx.x % 32;
    if (cluster_ == 1) {
      if (lane == 0) empty_[stage].arrive();
    } else if (lane < cluster_) {
      empty_[stage].arrive_in(lane);
    }
  }

  // Consumers need not wait for the kernel ahead: x arrives only after the producer has.
  __device__ void consume() const {
    const int warp = warp_index();
    RingCursor ring;
    for_each_tile([&](Tile tile) {
      float sums[kCols / 2];
      int previous = 0;
      for (int step = 0; step < steps_; ++step, ring.advance(p_.stages)) {
        const uint64_t x = describe(x_at(ring.stage) + warp / 4 * 64 * kGemmChunkBytes);
        const uint64_t weights = describe(weights_at(ring.stage));
        full_[ring.stage].wait(ring.lap);
        begin_products();
#pragma unroll
        for (int k = 0; k < 4 * kChunks; ++k) {
          multiply<T>(sums, offset_by(x, k / 4 * x_chunk_bytes_ + k % 4 * 32),
                      offset_by(weights, k / 4 * kWeightChunkBytes + k % 4 * 32), step + k > 0);
        }
        commit_products();
        wait_for_products<1>();
        if (step > 0) release(previous);
        previous = ring.stage;
      }
      wait_for_products<0>();
      pin(sums);
      release(previous);
      if (tile.row + 16 * warp < rows_) finish(sums, tile.row + 16 * warp, tile.weight_row);
    });
  }

  __device__ float activate(float value) const {
    constexpr float kLog2E = 1.4426950408889634F;
    const float slope = fmaf(value * value, -kLog2E * p_.cubic, -kLog2E * p_.linear);
    return __fdividef(value, 1 + fast_exp2(value * slope));
  }

  // Bias, activation and store, for the 16 rows of this warp.
  __device__ void finish(float (&sums)[kCols / 2], int first_row, int weight_row) const {
    const int pair = threadIdx.x % 4 * 2;
    if (p_.bias != nullptr) {
#pragma unroll
      for (int j = 0; j < kCols / 8; ++j) {
        if (weight_row + 8 * j >= p_.weight_rows) continue;
        const float2 bias = *reinterpret_cast<const float2*>(p_.bias + weight_row + 8 * j + pair);
#pragma unroll
        for (int i = 0; i < 4; ++i) sums[4 * j + i] += i % 2 == 0 ? bias.x : bias.y;
      }
    }
    if (p_.linear != 0) {
#pragma unroll
      for (int i = 0; i < kCols / 2; ++i) {
        if (i % 8 < 4) sums[i] = activate(sums[i]);
      }
      if (!p_.gated) {
#pragma unroll
        for (int i = 0; i < kCols / 2; ++i) {
          if (i % 8 >= 4) sums[i] = activate(sums[i]);
        }
      }
    }

    const int first_col = p_.gated ? weight_row / 2 : weight_row;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = first_row + threadIdx.x % 32 / 4 + 8 * half;
      const int cols = row < rows_ ? p_.outputs - first_col : 0;
      const int64_t at = static_cast<int64_t>(row) * p_.out_stride + first_col;
      const float* own = sums + 2 * half;
      if (p_.float_out) {
#pragma unroll
        for (int j = 0; j < kCols / 8; ++j) {
          if (8 * j >= cols) continue;
          *reinterpret_cast<float2*>(static_cast<float*>(p_.out) + at + 8 * j + pair) = {
              own[4 * j], own[4 * j + 1]};
        }
      } else if (p_.gated) {
        store_row<kCols / 16>(static_cast<T*>(p_.out) + at, cols, [&](int j) {
          return pack<T>(own[8 * j] * own[8 * j + 4], own[8 * j + 1] * own[8 * j + 5]);
        });
      } else {
        store_row<kCols / 8>(static_cast<T*>(p_.out) + at, cols,
                             [&](int j) { return pack<T>(own[4 * j], own[4 * j + 1]); });
      }
    }
  }

  const GemmParams& p_;
  Barrier* full_;
  Barrier* empty_;
  uint32_t ring_;
  int rows_;
  int cluster_;
  int x_chunk_bytes_;
  int steps_;
};

}  // namespace

#define WL_GEMM(T, warpgroups, cols, chunks)                                                   \
  extern "C" __global__ __launch_bounds__(gemm_threads(warpgroups), 3 - warpgroups) void       \
      gemm_##warpgroups##_##cols##_##chunks##_##T(const __grid_constant__ GemmParams params) { \
    Gemm<T, warpgroups, cols, chunks>::run(params);                                            \
  }
#define WL_GEMMS(...) WL_GEMM(float16, __VA_ARGS__) WL_GEMM(bfloat16, __VA_ARGS__)
WARPLOOM_GEMM_TILES(WL_GEMMS)

}  // namespace warploom::cuda
