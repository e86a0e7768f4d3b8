// out = activation(x W^T + bias), from one row to thousands.
//
//   x    [rows, inputs]         16-bit
//   W    [weight_rows, inputs]  16-bit; if gated, 8 gate rows and 8 up rows in turn
//   out  [rows, outputs]        16-bit or fp32; its stride is a multiple of 8
//
// Work:   a persistent grid takes tiles of 64 or 128 tokens by 16 to 256 weight rows. One thread
//         copies operands through a ring of stages; each warpgroup multiplies 64 tokens. The
//         blocks of a cluster take neighbouring tiles and load the operand they share once.
// Order:  every output is one chain of wgmma steps of 16, from input 0 upwards, in fp32. Nothing
//         splits K, so tile shape and batch cannot change a bit. Few rows fill the GPU with narrow
//         tiles instead.
// Launch: weights start to load before the kernel ahead has finished.
// Graphs: the row count comes from device memory. Rows past it are not written.
// Floor:  weight bytes / memory bandwidth, or operations / tensor rate; measured by gemm_bench.
// Needs:  sm_90a; inputs a multiple of 8.
#pragma once

#include <cuda.h>

#include <cstdint>

namespace warploom::cuda {

// X(warpgroups, tile columns, chunks of kGemmChunk inputs in a stage)
#ifdef WARPLOOM_FAST
// A tile of one chunk leaves room for enough stages at any shape, so either could run them all.
#define WARPLOOM_GEMM_TILES(X) X(1, 96, 1) X(2, 128, 1)
#else
#define WARPLOOM_GEMM_TILES(X) \
  X(1, 16, 4)                  \
  X(1, 32, 4)                  \
  X(1, 32, 2)                  \
  X(1, 48, 2)                  \
  X(1, 64, 2)                  \
  X(1, 96, 1)                  \
  X(1, 112, 1)                 \
  X(1, 128, 1)                 \
  X(1, 224, 1)                 \
  X(2, 32, 2)                  \
  X(2, 48, 2)                  \
  X(2, 64, 2)                  \
  X(2, 96, 1)                  \
  X(2, 128, 1)                 \
  X(2, 192, 1)                 \
  X(2, 224, 1)                 \
  X(2, 256, 1)
#endif

inline constexpr int kGemmChunk = 64;  // Inputs in one 128-byte swizzled row.
inline constexpr int kGemmChunkBytes = 2 * kGemmChunk;
inline constexpr int kGemmMaxStages = 16;
inline constexpr int kGateRows = 8;

constexpr int gemm_threads(int warpgroups) { return 128 * warpgroups + 32; }

struct GemmParams {
  CUtensorMap x;       // Boxes of kGemmChunk by x_rows / x_sharers.
  CUtensorMap weight;  // Boxes of kGemmChunk by tile columns / weight_sharers.
  const int32_t* rows;
  const float* bias;  // [weight_rows rounded up to 8], in W's order, or null.
  void* out;
  int32_t out_stride;
  int32_t inputs;
  int32_t weight_rows;
  int32_t outputs;

  // Tokens that a tile loads. Under 64, wgmma reads on into the stage's weights, and those rows of
  // its result are dropped.
  int32_t x_rows;
  int32_t stages;
  int32_t x_sharers;  // The cluster's size is their product, and one of them is 1.
  int32_t weight_sharers;

  // activation(v) = v * sigmoid(v * (linear + cubic * v^2)), which covers SiLU and tanh-GELU. There
  // is none if `linear` is 0.
  float linear;
  float cubic;
  bool gated;
  bool float_out;
  bool stream_weights;  // Each is read once, so it should not displace anything in L2.
};

}  // namespace warploom::cuda
