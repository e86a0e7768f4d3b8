// The product of gemm.h, for weights in INT4 or INT8.
//
//   x  [rows, places]  16-bit for INT4. For INT8 it is INT8 too, with a scale for each row
//   W  runs of kRunRows rows, as IntegerLayout describes them
//
// Work:   a persistent grid takes tiles of 8 to 256 tokens by a run for each warpgroup. The weights
//         are wgmma's left operand, which comes from registers: so each is unfolded once, and few
//         tokens cost few operations. A lone warpgroup unfolds at half the rate of several, so
//         where runs are few, several take turns at one and hand its sums on through shared memory.
//         `prepare_inputs` comes first if x must be quantized, or its columns reordered.
// Order:  every output is one chain of wgmma steps, from place 0 upwards. INT8's sums are exact.
// Launch: as in gemm.h, but one thread copies the weights and another x.
// Floor:  weight bytes / memory bandwidth, or operations / tensor rate.
// Needs:  rows of x padded with zeros to whole chunks.
#pragma once

#include <cstddef>

#include "cuda/kernels/gemm.h"

namespace warploom::cuda {

// X(most runs, tokens, chunks in a stage, warpgroups that take turns at a run)
// clang-format off
#define WARPLOOM_INT4_TILES(X)                                                    \
  X(1, 8, 4, 3) X(1, 16, 4, 3) X(1, 32, 4, 3) X(1, 64, 4, 3)                      \
  X(4, 8, 4, 1) X(4, 16, 4, 1) X(4, 32, 2, 1) X(3, 64, 2, 1) X(2, 128, 1, 1) X(2, 256, 1, 1)
#define WARPLOOM_INT8_TILES(X) X(4, 16, 1, 1) X(3, 64, 1, 1) X(2, 128, 1, 1) X(2, 256, 1, 1)
// clang-format on

struct IntegerTile {
  int runs;
  int tokens;
  int chunks;
  int turns;

  constexpr bool trades_registers() const { return tokens > 128; }
  constexpr int threads(int own_runs) const {
    return 128 * own_runs * turns + (trades_registers() ? 128 : 64);
  }
  constexpr int x_bytes() const { return chunks * tokens * kGemmChunkBytes; }  // Of a stage.
  constexpr int relay_bytes() const { return turns > 1 ? 4 * 64 * tokens : 0; }
};

inline constexpr int kRunRows = 64;
inline constexpr int kRowPlaces = 256;  // A row is padded to a multiple.

// A run holds its weights for one chunk of x after another, as 16 bytes for each thread of a
// warpgroup. Thread 32w + 4g + t has rows 16w + g and 8 below it.
//
//   INT4  [pair of chunks]: scales [kPlaces / scale_places][8w + g][row], then codes
//         [chunk][thread][half of the chunk][row]. A word of codes has the places from 2t, 8 + 2t,
//         16 + 2t and 24 + 2t in its lower four nibbles, and those after them in the upper four.
//         A word of scales has the scale and then `code_base + zero`, both in the dtype.
//   INT8  [chunk][quarter of it][thread][half of that][row], each word with the places from 4t.
//         After the last chunk: a float for each row, its scale.
struct IntegerLayout {
  static constexpr int kPlaces = 128;  // Of a pair of INT4's chunks, or of one of INT8's.
  static constexpr int kScaleBytes = 4 * kRunRows;
  static constexpr int kInt4Bytes = kRunRows * kPlaces / 4;  // Of a chunk's codes.
  static constexpr int kInt8Bytes = kRunRows * kPlaces;

  int32_t places;        // Padded.
  int32_t scale_places;  // 32, 64 or 128; or 0 for INT8.

  constexpr bool is_int8() const { return scale_places == 0; }
  constexpr int chunks() const { return places / kPlaces * (is_int8() ? 1 : 2); }
  constexpr int scale_bytes() const { return is_int8() ? 0 : kPlaces / scale_places * kScaleBytes; }
  constexpr int run_bytes() const {
    return is_int8() ? chunks() * kInt8Bytes + kScaleBytes : bytes_of(chunks());
  }
  // From an even one.
  constexpr int bytes_of(int chunks) const {
    return is_int8() ? chunks * kInt8Bytes : chunks * kInt4Bytes + (chunks + 1) / 2 * scale_bytes();
  }
};

// The bits of 1,024 or 128. With a code for its last four, it is that much more.
constexpr uint16_t code_base(bool is_float16) { return is_float16 ? 0x6400 : 0x4300; }

// With few rows, a product takes longer than its weights take to arrive. So once a block has asked
// for all its own, it asks L2 for those of the next product, until it ends.
struct Lookahead {
  static constexpr int kPieceBytes = 4096;

  const std::byte* first;  // Of the first run's pieces.
  int32_t run_bytes;
  int32_t runs;
  int32_t pieces;   // Of all runs, which take turns. 0: none.
  int32_t pace_ns;  // Between a block's pieces.
};

// Of GemmParams, it reads what describes x, the rows, the ring, the stack and the finish.
struct IntegerGemmParams : GemmParams {
  const std::byte* runs;
  IntegerLayout layout;
  int32_t scale_bytes;  // The layout's, to spare the divisions.
  int32_t scale_shift;  // From a count of 32 places to one of scales.
  int32_t run_bytes;
  int32_t slot_bytes;  // Of one run in one stage.
  int32_t tile_runs;
  bool x_is_ready;  // The kernel ahead only computes `changes`.
  Lookahead ahead;
};

inline constexpr int kInputsThreads = 512;

// Its shared memory is a row of `in`.
struct PrepareInputsParams {
  const int32_t* count;  // Of rows, or of spans if there are any.
  const Span* spans;
  int32_t span_rows;  // The most in one.
  const void* in;
  int32_t in_stride;
  int32_t inputs;
  const int32_t* order;  // [expert, places], as in Int4Source. Null for INT8.
  void* out;             // [rows, places]
  float* scales;         // Of INT8.
  int32_t places;
};

}  // namespace warploom::cuda
