// The products of gemm.h and integer_gemm.h for every GPU, on the same layouts.
//
// Work:   a persistent grid takes tiles of 32 to 256 weight rows by 8 to 128 tokens. All threads
//         copy operands through a ring of stages. The weights are mma's left operand, so few tokens
//         cost few operations, and what is not in x's type is unfolded in registers.
// Order:  every output is one chain of steps of 32 bytes of x, from input 0 upwards. With FP8
//         weights each chunk is a chain of its own, which is scaled and added in fp32. Nothing
//         splits K, so tile shape and batch cannot change a bit.
// Graphs: the row count comes from device memory. Rows past it are neither read nor written.
// Floor:  weight bytes / memory bandwidth, or operations / tensor rate; measured by kernel_bench.
#pragma once

#include "cuda/kernels/integer_gemm.h"

namespace warploom::cuda::portable {

// X(weight rows, tokens, a warp's weight rows, a warp's tokens, steps in a stage, stages)
// clang-format off
#define WARPLOOM_PORTABLE_TILES(X, ...)                                          \
  X(__VA_ARGS__, 32, 8, 16, 8, 16, 4) X(__VA_ARGS__, 32, 32, 16, 16, 8, 4)       \
  X(__VA_ARGS__, 64, 64, 32, 32, 4, 4) X(__VA_ARGS__, 128, 128, 32, 64, 4, 3)
#define WARPLOOM_PORTABLE_INT4_TILES(X, ...) X(__VA_ARGS__, 256, 128, 64, 64, 4, 3)
#define WARPLOOM_PORTABLE_PLAIN_TILES(X, ...)                                    \
  X(__VA_ARGS__, 16, 8, 16, 8, 16, 4)                                            \
  X(__VA_ARGS__, 256, 128, 64, 64, 4, 3) X(__VA_ARGS__, 256, 128, 64, 64, 2, 4)
// clang-format on

// How the weights are held. kWidened is FP8 with x in 16 bits, for GPUs without FP8 units.
enum class Format : uint8_t { kPlain, kFloat8, kWidened, kMxFloat4, kInt4, kInt8 };

inline constexpr int kStepBytes = 32;
inline constexpr int kChunkSteps = kGemmChunkBytes / kStepBytes;

// A stage holds its x, its weights, and with FP8 the scales of its chunks.
struct Tile {
  Format format;
  int rows;
  int tokens;
  int warp_rows;
  int warp_tokens;
  int steps;
  int stages;

  constexpr int multiplying_warps() const { return rows / warp_rows * (tokens / warp_tokens); }
  constexpr int threads() const { return 32 * std::max(multiplying_warps(), 4); }
  constexpr int resident_blocks(int level) const {  // As registers allow.
    return threads() > 128 ? 1 : level >= 80 ? 3 : 2;
  }

  constexpr bool has_scales() const {
    return format == Format::kFloat8 || format == Format::kWidened;
  }
  constexpr int chunks() const { return steps / kChunkSteps; }
  constexpr int runs() const { return ceil_div(rows, kScaleRunRows); }

  // Of 16 weight rows. In 4 bits, their codes are followed by their scales.
  constexpr int chunk_bytes() const {
    if (format == Format::kInt4) return 512 + 128;
    if (format == Format::kMxFloat4) return 512 + 32;
    return (format == Format::kWidened ? 8 : 16) * kGemmChunkBytes;
  }

  constexpr int x_bytes() const { return tokens * steps * kStepBytes; }
  constexpr int weight_bytes() const { return rows / 16 * chunk_bytes() * steps / kChunkSteps; }
  // For each chunk: the RunScales of the weights, then the floats of x if that is in FP8 too.
  constexpr int chunk_scale_bytes() const {
    return (has_scales() ? 16 * runs() : 0) + (format == Format::kFloat8 ? 4 * tokens : 0);
  }
  constexpr int stage_bytes() const {
    return round_up(x_bytes() + weight_bytes() + chunks() * chunk_scale_bytes(), 128);
  }
  // Turing keeps the others in registers.
  constexpr int stages_at(int level) const { return level >= 80 ? stages : 2; }
  constexpr int shared_bytes(int level) const { return stages_at(level) * stage_bytes(); }
  // If not, its kernel is empty.
  constexpr bool exists_at(int level) const {
    return level >= 80 || shared_bytes(level) <= 64 << 10;
  }
};

// It uses none of the tensor maps, and nothing that describes Hopper's ring.
struct Params : IntegerGemmParams {
  const std::byte* x_data;
  int32_t x_stride;  // These four are in bytes.
  int32_t x_bytes;   // Of a row, or of a head.
  int32_t weight_stride;
  int32_t head_stride;
  int32_t span_tiles;  // How many cover the longest span.
  // As PackedLinear::scales and DeviceCodes::scales, where they are by blocks. Or null.
  const RunScales* weight_blocks;
  const float* x_blocks;
  int32_t weight_runs;
  int32_t x_blocks_stride;
};

}  // namespace warploom::cuda::portable
