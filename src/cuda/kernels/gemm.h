// out = activation(x W^T + bias), from one row to thousands.
//
//   x    [rows, inputs]         16-bit, or FP8 with scales as in codes.h
//   W    [weight_rows, inputs]  as x is; if gated, 8 gate rows and 8 up rows in turn
//   out  [rows, outputs]        16-bit or fp32 with a stride that is a multiple of 8, or FP8
//
// Work:   a persistent grid takes tiles of 64 or 128 tokens by 16 to 256 weight rows. One thread
//         copies operands through a ring of stages; each warpgroup multiplies 64 tokens. The
//         blocks of a cluster take neighbouring tiles and load the operand they share once.
//         With experts, W is a stack of weights and a tile's tokens are a Span. MXFP4 is unfolded
//         to 16 bits in shared memory, by one more warpgroup.
//         A linked product also moves x or its results between GPUs, as couriers.h describes.
// Order:  every output is one chain of wgmma steps of 32 bytes, from input 0 upwards. With
//         Scaling::kBlocks each chunk is a chain of its own, which is scaled and added in fp32.
//         Nothing splits K, so tile shape and batch cannot change a bit. Few rows fill the GPU with
//         narrow tiles instead.
// Launch: weights start to load before the kernel ahead has finished, and the next kernel may start
//         as the last loads are issued, so memory stays busy between two products. See Handover.
// Graphs: the row count comes from device memory. Rows past it are not written.
// Floor:  weight bytes / memory bandwidth, or operations / tensor rate; measured by kernel_bench.
// Needs:  rows of x and W padded with zeros to whole chunks.
#pragma once

#include <cuda.h>

#include <algorithm>
#include <cstdint>

#include "base/math.h"
#include "cuda/kernels/codes.h"
#include "cuda/kernels/couriers.h"
#include "cuda/kernels/mxfp4.h"
#include "cuda/kernels/spans.h"

namespace warploom::cuda {

// X(warpgroups, tile columns, chunks in a stage), for each Scaling of x.
// clang-format off
#ifdef WARPLOOM_FAST
// The last of each list can run every shape.
#define WARPLOOM_GEMM_TILES(X) X(1, 96, 1) X(2, 128, 1)
#define WARPLOOM_GEMM_TILES_BY_ROWS(X) X(1, 256, 1)
#define WARPLOOM_GEMM_TILES_BY_BLOCKS(X) X(1, 256, 1)
#define WARPLOOM_LINKED_TILES(X) X(2, 256, 1)
#else
#define WARPLOOM_GEMM_TILES(X)                                                              \
  X(1, 16, 4) X(1, 32, 4) X(1, 32, 2) X(1, 48, 2) X(1, 64, 2) X(1, 96, 1) X(1, 112, 1)      \
  X(1, 128, 1) X(1, 224, 1)                                                                 \
  X(2, 32, 2) X(2, 48, 2) X(2, 64, 2) X(2, 96, 1) X(2, 128, 1) X(2, 192, 1) X(2, 224, 1)    \
  X(2, 256, 1)
#define WARPLOOM_GEMM_TILES_BY_ROWS(X)                                                      \
  X(1, 32, 4) X(1, 48, 2) X(1, 96, 1) X(1, 256, 1)                                          \
  X(2, 48, 2) X(2, 96, 1) X(2, 128, 1) X(2, 160, 1) X(2, 192, 1) X(2, 256, 1)
#define WARPLOOM_GEMM_TILES_BY_BLOCKS(X)                                                    \
  X(1, 16, 4) X(1, 32, 4) X(1, 64, 2) X(1, 128, 1) X(1, 256, 1)                             \
  X(2, 64, 2) X(2, 96, 1) X(2, 128, 1) X(2, 160, 1) X(2, 192, 1) X(2, 256, 1)
#define WARPLOOM_LINKED_TILES(X) X(2, 128, 1) X(2, 160, 1) X(2, 192, 1) X(2, 256, 1)
#endif
#define WARPLOOM_EXPERT_TILES(X) X(1, 64, 2) X(1, 96, 1) X(1, 128, 1) X(2, 128, 1) X(2, 256, 1)
#define WARPLOOM_EXPERT_TILES_MX(X) X(1, 64, 2) X(1, 192, 1) X(2, 192, 1)
#define WARPLOOM_EXPERT_TILES_BY_ROWS(X) X(1, 96, 1) X(1, 256, 1) X(2, 256, 1)
#define WARPLOOM_EXPERT_TILES_BY_BLOCKS(X) X(1, 64, 2) X(1, 128, 1) X(1, 256, 1) X(2, 256, 1)
#define WARPLOOM_LINKED_EXPERT_TILES(X) X(2, 256, 1)
#define WARPLOOM_LINKED_EXPERT_TILES_MX(X) X(2, 192, 1)
// clang-format on

inline constexpr int kGemmChunkBytes = 128;  // One swizzled row, and one block of FP8.
inline constexpr int kGemmMaxChunks = 4;
inline constexpr int kGemmMaxStages = 16;
inline constexpr int kGemmMaxCols = 256;
inline constexpr int kGateRows = 8;
// Only a gated tile this wide has a whole block of the output, which it needs to quantize it.
inline constexpr int kCodesTileCols = 2 * kFloat8Block;

// Where W has a checkpoint's row.
constexpr int packed_row(bool gated, int weight_rows, int row) {
  if (!gated) return row;
  const int outputs = weight_rows / 2;
  const int output = row % outputs;
  return (output / kGateRows * 2 + row / outputs) * kGateRows + output % kGateRows;
}

// The scales of one chunk of kScaleRunRows rows of W. Groups of kGateRows take them in turn.
struct alignas(16) RunScales {
  float of_group[2];
};
inline constexpr int kRunScalesFloats = sizeof(RunScales) / sizeof(float);

// What W is.
enum class Stack : uint8_t { kOne, kExperts, kMxExperts };

inline constexpr int kStagedCols =
    128;  // Of a warp's 16 rows, that the copy engine stores at once.

// Shared memory holds the stages' operands, then the stages' scales or MXFP4, then each warp's copy
// of the scales that finish a tile, or its staged results.
struct GemmTile {
  Scaling scaling;
  int warpgroups;
  int cols;
  int chunks;
  Stack stack = Stack::kOne;
  bool linked = false;

  constexpr bool unfolds() const { return stack == Stack::kMxExperts; }
  // The tiles that need the most registers take them from a whole warpgroup of producers.
  constexpr bool trades_registers() const {
    return unfolds() ? warpgroups == 2 : scaling == Scaling::kBlocks && cols > 128;
  }
  // Those that multiply, then those that unfold, then the producer's, then those for links.
  constexpr int producer_warp() const { return 4 * warpgroups + (unfolds() ? 4 : 0); }
  constexpr int threads() const {
    return 32 * producer_warp() + (trades_registers() || linked ? 128 : 32);
  }
  constexpr int resident_blocks() const { return unfolds() ? 1 : 3 - warpgroups; }

  // A tile reads RunScales only if its columns divide a run or are whole runs.
  constexpr int runs() const { return ceil_div(cols, kScaleRunRows); }
  constexpr bool fits_runs() const {
    return cols % kScaleRunRows == 0 || kScaleRunRows % cols == 0;
  }

  // Of a stage, as they are read from memory.
  constexpr int weight_bytes() const {
    return unfolds() ? scale_bytes(0) : chunks * cols * kGemmChunkBytes;
  }
  constexpr int operand_bytes(int x_rows) const {
    return chunks * (x_rows + cols) * kGemmChunkBytes;
  }
  // Those of W in the first 128 bytes, then those of x. A warp reads 16 rows' even if it has 8.
  constexpr int scale_bytes(int x_rows) const {
    if (unfolds()) return cols / kMxRunRows * chunks * static_cast<int>(sizeof(MxTile));
    if (scaling != Scaling::kBlocks) return 0;
    return 128 + round_up(4 * (chunks * x_rows + x_rows % 16), 128);
  }
  constexpr int stage_bytes(int x_rows) const {
    return operand_bytes(x_rows) + scale_bytes(x_rows);
  }
  // The copy engine stores the results while the next tile begins. Experts have few inputs, so the
  // stores are much of their time.
  constexpr bool stages_results() const {
    return stack == Stack::kExperts && scaling == Scaling::kNone && cols == kGemmMaxCols;
  }
  constexpr int warp_bytes() const {
    if (stages_results()) return 2 * 16 * kStagedCols;
    return scaling == Scaling::kNone ? 0 : 4 * (cols + 16);
  }
};

// Tiles go through one strip after another, and across a strip before they go along it.
struct StripPlace {
  int edge;  // Of its strip.
  int over;
  int along;
};

constexpr StripPlace place_in_strips(int index, int breadth, int length, int strip) {
  const int edge = index / (strip * length) * strip;
  const int thickness = std::min(strip, breadth - edge);
  const int within = index - edge * length;
  return {edge, edge + within % thickness, within / thickness};
}

enum class GemmOutput : uint8_t { kFloat16, kBFloat16, kFloat32, kCodes };

// With few rows, the time between products counts. All zero with many.
struct Handover {
  // The next kernel may start this many steps before the end, since it takes a while to load.
  int32_t lead_steps;
  // Between loads while the kernel ahead runs. A burst would fill the memory system's queues, and
  // that kernel's own few loads would wait behind it.
  int32_t pace_ns;
  // The code that finishes a tile runs once beforehand and stores nothing, which caches it.
  bool rehearses;
};

// The experts' weights, biases and scales follow each other.
struct GemmStack {
  const Span* spans;    // GemmParams::rows counts these. None has more rows than a cluster takes.
  int32_t expert_rows;  // From one expert's weight rows to the next: a multiple of kScaleRunRows.
  int32_t mx_runs;      // Of all experts.
  const MxTile* mx;
  bool spans_are_settled;  // If not, the kernel ahead may still be writing them.
  bool clamps;             // As Activation::kClampedSwiglu.
};

struct GemmParams {
  // Both are [chunk, row, byte]. Those who share a box load a slice each: of its chunks if it has
  // several, or else of its rows.
  CUtensorMap x;
  CUtensorMap weight;
  CUtensorMap x_scales;    // [chunk, 1, row], with Scaling::kBlocks.
  CUtensorMap run_scales;  // [chunk, 1, floats of RunScales], if `has_run_scales`.
  CUtensorMap staged_out;  // [chunk, row, byte], if `stages_results`.
  const int32_t* rows;
  // In W's order, with kGemmMaxCols zeros after them, or null.
  const float* bias;
  const float* column_scales;
  const float* row_scales;  // Of x, with Scaling::kRows: a multiple of 16.
  void* out;
  DeviceCodes codes;
  int32_t out_stride;
  int32_t chunks;
  int32_t weight_rows;
  int32_t outputs;

  // Tokens that a tile loads. Under 64, wgmma reads on into the stage's weights, and those rows of
  // its result are dropped.
  int32_t x_rows;
  int32_t stages;
  int32_t x_sharers;  // The cluster's size is their product, which is 1 or 2.
  int32_t weight_sharers;
  Handover handover;

  // activation(v) = v * sigmoid(v * (linear + cubic * v^2)), which covers SiLU and tanh-GELU. There
  // is none if `linear` is 0.
  float linear;
  float cubic;
  GemmOutput output;
  bool gated;
  bool adds;  // To a 16-bit `out`.
  bool has_run_scales;
  bool stages_results;
  bool stream_weights;  // Each is read once, so it should not displace anything in L2.

  // If not 0, W is a 16-bit weight for each head, of so many rows. They are whole tiles, and head h
  // reads x from chunk h * head_chunks.
  int32_t head_rows;
  int32_t head_chunks;
  GemmStack stack;
  Transfer transfer;  // If it is linked.
  // If not null, the kernel ahead is that of low_rank.h, and these are added before the activation.
  const uint16_t* changes;
};

}  // namespace warploom::cuda
