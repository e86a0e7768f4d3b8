// How a product's operands get into a stage, and from there into the registers of `add_product`.
//
// Each class of weights is made for a tile, and has
//   copy(to, step, copy)     its part of a Feed's batch, for the stage that begins with `step`
//   fetch(at, group, step)   a lane's share of the tile's rows from 16 * group; `step` is the
//   stage's unfold(fetched, step, a) which makes those the left operand
#pragma once

#include "cuda/kernels/codes.cuh"
#include "cuda/kernels/four_bits.cuh"
#include "cuda/kernels/mma.cuh"
#include "cuda/kernels/portable/gemm.h"

namespace warploom::cuda::portable {

// Where a tile lies.
struct Place {
  int row;
  int end_row;
  int weight_row;
  int stack_row;  // Among the weight rows of all experts.
};

// kRowBytes of each of a matrix's kRows. In shared memory, their units of 16 bytes are swizzled so
// that neither one unit of 8 rows nor two units of 4 rows share a bank.
template <int kRows, int kRowBytes, int kThreads>
class RowPanel {
 public:
  static constexpr int kCopies = ceil_div(kRows * kRowBytes / 16, kThreads);

  RowPanel() = default;

  __device__ RowPanel(const std::byte* first, int stride, int rows, int row_bytes)
      : own_(first + int64_t{own_row()} * stride + 16 * own_unit()),
        stride_(stride),
        rows_(rows - own_row()),
        bytes_(row_bytes - 16 * own_unit()) {}

  template <typename Copy>
  __device__ void copy(uint32_t to, int byte, Copy copy) const {
    const std::byte* from = own_ + byte;
    const int rows = byte < bytes_ ? rows_ : 0;
#pragma unroll
    for (int i = 0; i < kCopies; ++i, from += kPassRows * stride_) {
      copy(i, moved(to + offset(own_row(), own_unit()), i * kPassRows, 0), from,
           i * kPassRows < rows);
    }
  }

  __device__ static constexpr int offset(unsigned row, unsigned unit) {
    const unsigned turn = row / (kRowBytes == 64 ? 2 : 1) % (kRowBytes == 64 ? 2 : 4) * 2;
    return row * kRowBytes + (unit ^ turn ^ row / 4 % 2) * 16;
  }

  // By constants that share no bit with the address's own row and unit. Most of that is an
  // addition, which an instruction does for free.
  __device__ static uint32_t moved(uint32_t address, int row, int unit) {
    return (address ^ offset(row, unit) % 128) + offset(row, unit) / 128 * 128;
  }

 private:
  static constexpr int kUnits = kRowBytes / 16;
  static constexpr int kPassRows = kThreads / kUnits;
  static_assert(kRowBytes >= 64 && kRows % kPassRows == 0);

  __device__ static int own_row() { return threadIdx.x / kUnits; }
  __device__ static int own_unit() { return threadIdx.x % kUnits; }

  const std::byte* own_;
  int stride_;
  int rows_;  // These two count from this thread's own.
  int bytes_;
};

template <Tile kTile>
class Inputs {
 public:
  using Panel = RowPanel<kTile.tokens, kTile.steps * kStepBytes, kTile.threads()>;
  static constexpr int kCopies = Panel::kCopies;
  static constexpr int kGroups = kTile.warp_tokens / 8;
  using Fetched = uint32_t[2 * kGroups];

  Inputs() = default;

  __device__ Inputs(const Params& p, Place place)
      : panel_(p.x_data + int64_t{place.row} * p.x_stride +
                   (p.head_rows != 0 ? place.weight_row / p.head_rows * p.head_stride : 0),
               p.x_stride, place.end_row - place.row, p.x_bytes) {}

  template <typename Copy>
  __device__ void copy(uint32_t to, int step, Copy copy) const {
    panel_.copy(to, step * kStepBytes, copy);
  }

  // For widened weights a lane takes four neighbouring values, as it does of their codes.
  __device__ static void fetch(uint32_t at, int first_token, int step, Fetched& b) {
    const int lane = lane_index();
    if constexpr (kTile.format == Format::kWidened) {
      const uint32_t own = at + Panel::offset(first_token + lane / 4, lane / 2 % 2) + lane % 2 * 8;
#pragma unroll
      for (int i = 0; i < kGroups; ++i) {
        reinterpret_cast<uint2&>(b[2 * i]) = in_shared<uint2>(Panel::moved(own, 8 * i, 2 * step));
      }
    } else {
      constexpr int kMatrices = kGroups == 1 ? 2 : 4;
      const int token = first_token + lane / 16 * (kGroups == 1 ? 0 : 8) + lane % 8;
      const uint32_t own = at + Panel::offset(token, lane / 8 % 2);
#pragma unroll
      for (int i = 0; i < kGroups; i += 2) {
        load_matrices(reinterpret_cast<uint32_t (&)[kMatrices]>(b[2 * i]),
                      Panel::moved(own, 8 * i, 2 * step));
      }
    }
  }

 private:
  Panel panel_;
};

// Format::kPlain, kFloat8 and kWidened.
template <typename T, Tile kTile>
class RowWeights {
 public:
  static constexpr bool kWidens = kTile.format == Format::kWidened;
  static constexpr int kOwnStepBytes = kWidens ? kStepBytes / 2 : kStepBytes;
  using Panel = RowPanel<kTile.rows, kTile.steps * kOwnStepBytes, kTile.threads()>;
  static constexpr int kCopies = Panel::kCopies;

  struct Fetched {
    uint32_t words[kWidens ? 2 : 4];
  };

  RowWeights() = default;

  __device__ RowWeights(const Params& p, Place place)
      : panel_(p.runs + int64_t{place.stack_row} * p.weight_stride, p.weight_stride,
               p.weight_rows - place.weight_row, p.weight_stride) {}

  template <typename Copy>
  __device__ void copy(const Params&, uint32_t to, int step, Copy copy) const {
    panel_.copy(to, step * kOwnStepBytes, copy);
  }

  __device__ static Fetched fetch(uint32_t at, int first_group, int group, int step) {
    const int lane = lane_index();
    const uint32_t own = at + Panel::offset(16 * first_group + lane % 16, kWidens ? 0 : lane / 16);
    Fetched fetched;
    load_matrices(fetched.words, Panel::moved(own, 16 * group, step * kOwnStepBytes / 16));
    return fetched;
  }

  __device__ static void unfold(const Fetched& fetched, int, uint32_t (&a)[4]) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if constexpr (kWidens) {
        a[i] = widen_pair<T>(fetched.words[i % 2], i >= 2);
      } else {
        a[i] = fetched.words[i];
      }
    }
  }

 private:
  Panel panel_;
};

// The formats that lie in runs, in which 16 rows have 512 bytes for each chunk, or in INT8 for each
// step. A stage holds such pieces by group of rows, and then the scales of each.
template <typename T, Tile kTile>
class RunWeights {
 public:
  static constexpr bool kIsInt4 = kTile.format == Format::kInt4;
  static constexpr bool kIsInt8 = kTile.format == Format::kInt8;
  static constexpr int kThreads = kTile.threads();
  static constexpr int kGroupPieces = kIsInt8 ? kTile.steps : kTile.chunks();
  static constexpr int kPieces = kTile.rows / 16 * kGroupPieces;
  static constexpr int kScaleUnits = kIsInt8 ? 0 : kIsInt4 ? 8 : 2;  // Of a piece.
  static constexpr int kCodeCopies = 32 * kPieces / kThreads;
  static constexpr int kCopies = kCodeCopies + (kIsInt8 ? 0 : 1);
  static_assert(32 * kPieces % kThreads == 0 && kScaleUnits * kPieces <= kThreads);

  using Fetched = uint4;  // INT8's operand; or the codes of the two rows, and then their scales.

  RunWeights() = default;

  __device__ RunWeights(const Params& p, Place place)
      : first_(p.runs + int64_t{place.stack_row / kRunRows} * p.run_bytes),
        first_group_(place.stack_row % kRunRows / 16),
        rows_(p.weight_rows - place.weight_row) {}

  template <typename Copy>
  __device__ void copy(const Params& p, uint32_t to, int step, Copy copy) const {
    // `offset_of(the piece's number along its rows, its group's in their run)`
    const auto copy_unit = [&](int i, int unit, int piece, auto offset_of) {
      const int group = first_group_ + piece / kGroupPieces;
      const int along = step / (kIsInt8 ? 1 : kChunkSteps) + piece % kGroupPieces;
      copy(i, to + 16 * unit, first_ + (group / 4 * p.run_bytes + offset_of(along, group % 4)),
           piece / kGroupPieces * 16 < rows_ && along < p.chunks * (kIsInt8 ? kChunkSteps : 1));
    };
#pragma unroll
    for (int i = 0; i < kCodeCopies; ++i) {
      const unsigned unit = i * kThreads + threadIdx.x;
      copy_unit(i, unit, unit / 32, [&](unsigned along, int group) {
        return codes_offset(p, along) + 512 * group + unit % 32 * 16;
      });
    }
    if constexpr (!kIsInt8) {
      if (threadIdx.x >= kScaleUnits * kPieces) return;
      const unsigned unit = threadIdx.x % kScaleUnits;
      copy_unit(kCodeCopies, 32 * kPieces + threadIdx.x, threadIdx.x / kScaleUnits,
                [&](unsigned along, int group) { return scales_offset(p, along, group, unit); });
    }
  }

  __device__ static Fetched fetch(uint32_t at, int first_group, int group, int step) {
    const int lane = lane_index();
    const int piece = (first_group + group) * kGroupPieces + step / (kIsInt8 ? 1 : kChunkSteps);
    const uint32_t codes = at + 512 * piece, scales = at + 512 * kPieces + 16 * kScaleUnits * piece;
    const int half = step / 2 % 2;  // Of the chunk.
    if constexpr (kIsInt8) {
      return in_shared<uint4>(codes + 16 * lane);
    } else if constexpr (kIsInt4) {
      const uint2 words = in_shared<uint2>(codes + 16 * lane + 8 * half);
      const uint2 factors = in_shared<uint2>(scales + 64 * half + lane / 4 * 8);
      return {words.x, words.y, factors.x, factors.y};
    } else {
      const auto codes_of = [&](int row) {
        const uint2 words = in_shared<uint2>(codes + 32 * row + step % kChunkSteps * 8);
        return permute(words.x, words.y, 0x40 + lane % 4 * 0x11);
      };
      const auto exponent_of = [&](int row) { return in_shared<uint8_t>(scales + 2 * row + half); };
      return {codes_of(lane / 4), codes_of(lane / 4 + 8), exponent_of(lane / 4),
              exponent_of(lane / 4 + 8)};
    }
  }

  __device__ static void unfold(const Fetched& fetched, int step, uint32_t (&a)[4]) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const uint32_t codes = row == 0 ? fetched.x : fetched.y;
      const uint32_t scale = row == 0 ? fetched.z : fetched.w;
      uint2 pairs{codes, scale};
      if constexpr (kIsInt4) {
        pairs = {int4_pair<T>(codes >> step % 2 * 8, scale),
                 int4_pair<T>(codes >> (step % 2 * 8 + 4), scale)};
      } else if constexpr (!kIsInt8) {
        pairs = mx_pairs<T>(codes, false, scale);
      }
      a[row] = pairs.x, a[2 + row] = pairs.y;
    }
  }

 private:
  __device__ static int pair_offset(const Params& p, unsigned chunk) {
    return chunk / 2 * (2 * IntegerLayout::kInt4Bytes + p.scale_bytes);
  }

  __device__ static int codes_offset(const Params& p, unsigned along) {
    if (kIsInt8) return along * (IntegerLayout::kInt8Bytes / kChunkSteps);
    if (!kIsInt4) return along * sizeof(MxTile);
    return pair_offset(p, along) + p.scale_bytes + along % 2 * IntegerLayout::kInt4Bytes;
  }

  // INT4 copies its scales once for each half of a chunk, however many places they cover.
  __device__ static int scales_offset(const Params& p, unsigned chunk, int group, unsigned unit) {
    if (!kIsInt4) return chunk * sizeof(MxTile) + sizeof(MxTile::codes) + 32 * group + 16 * unit;
    const int index = (chunk % 2 * 2 + unit / 4) >> p.scale_shift;
    return pair_offset(p, chunk) + index * IntegerLayout::kScaleBytes + 64 * group + unit % 4 * 16;
  }

  const std::byte* first_;  // Of the run that has the tile's first row.
  int first_group_;
  int rows_;
};

// The scales of FP8, by chunk.
template <Tile kTile>
struct ChunkScales {
  static constexpr bool kScalesX = kTile.format == Format::kFloat8;
  static constexpr int kUnits = kTile.chunk_scale_bytes() / 16;
  static constexpr int kChunks = kTile.chunks();
  static constexpr int kRuns = kTile.runs();
  static constexpr int kGroups = kTile.warp_tokens / 8;

  float2 of_weights;  // Of the upper and the lower rows.
  float2 of_x[kScalesX ? kGroups : 1];

  template <typename Copy>
  __device__ static void copy(const Params& p, Place place, uint32_t to, int step, Copy copy) {
    if (threadIdx.x >= kUnits * kChunks) return;
    const int chunk = step / kChunkSteps + threadIdx.x / kUnits, unit = threadIdx.x % kUnits;
    const int run = place.stack_row / kScaleRunRows + unit, row = place.row + 4 * (unit - kRuns);
    const void* from = p.weight_blocks + (chunk / (kScalesX ? 1 : 2) * p.weight_runs + run);
    bool exists = p.weight_blocks != nullptr && run < p.weight_runs;
    if (unit >= kRuns) {
      from = p.x_blocks + (chunk * p.x_blocks_stride + row);
      exists = p.x_blocks != nullptr && row < place.end_row;
    }
    copy(0, to + 16 * threadIdx.x, from, exists && chunk < p.chunks);
  }

  __device__ void fetch(const Params& p, uint32_t at, int first_row, int first_token, int chunk) {
    at += 16 * kUnits * chunk;
    of_weights = p.weight_blocks != nullptr ? in_shared<float2>(at + first_row / kScaleRunRows * 16)
                                            : float2{1, 1};
    at += 16 * kRuns + 4 * first_token + lane_index() % 4 * 8;
#pragma unroll
    for (int i = 0; kScalesX && i < kGroups; ++i) {
      of_x[i] = p.x_blocks != nullptr ? in_shared<float2>(at + 32 * i) : float2{1, 1};
    }
  }

  // For sum i of 16 weight rows.
  __device__ float operator[](int i) const {
    const float own = i / 2 % 2 == 0 ? of_weights.x : of_weights.y;
    if constexpr (kScalesX) return own * (i % 2 == 0 ? of_x[i / 4].x : of_x[i / 4].y);
    return own;
  }
};

}  // namespace warploom::cuda::portable
