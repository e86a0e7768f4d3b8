#include "cuda/adapter_image.h"

#include <algorithm>
#include <climits>

#include "base/error.h"
#include "cuda/kernels/gemm.h"

namespace warploom::cuda {
namespace {

constexpr int kFragmentValues = kFragmentBytes / 2;

// A recurrent layer's gates have a row for each head, so their parts may meet anywhere. They count
// as one part, with the ranks of all.
bool joins_parts(const PackedLinear& weight) {
  constexpr int kMostRows = 256;
  return !weight.gated && weight.weight_rows <= kMostRows;
}

size_t down_fragments(const PackedLinear& weight, int tiles) {
  return size_t{2} * kLowRankSlices * low_rank_steps(weight) * tiles;
}

size_t bytes_of(const PackedLinear& weight, int down_tiles, size_t up_tiles) {
  return (down_fragments(weight, down_tiles) + change_units(weight.weight_rows) * up_tiles) *
         kFragmentBytes;
}

std::vector<uint16_t> values_of(const MatrixSource& source, DType dtype) {
  std::vector<uint16_t> values(static_cast<size_t>(source.rows) * source.cols);
  source.read(0, source.rows, dtype, values.data());
  return values;
}

// A part that the adapter leaves alone counts as its neighbour, and has zeros in `up`.
LayerChange describe(const PackedLinear& weight, std::span<const LowRank::Part> parts) {
  LayerChange layer{.part_ends = {INT_MAX, INT_MAX},
                    .alternates = weight.gated && parts.size() > 1};
  for (size_t i = 0; i < parts.size(); ++i) {
    if (i >= kMaxAdaptedParts || parts[i].rows.first % kGateRows != 0) {
      throw InputError("the GPU adapts up to {} fused projections, of multiples of {} outputs",
                       kMaxAdaptedParts, kGateRows);
    }
    layer.tiles = std::max(layer.tiles, ceil_div(parts[i].ranks.count, kRankTile));
    if (i > 0) layer.part_ends[i - 1] = parts[i].rows.first;
  }
  layer.down_tiles = layer.tiles * static_cast<int>(parts.size());
  return layer;
}

void place_down(const PackedLinear& weight, const LowRank& change, const LayerChange& layer,
                DType dtype, uint16_t* out) {
  const std::vector<uint16_t> values = values_of(change.down, dtype);
  const int steps = low_rank_steps(weight);
  for (int first_tile = 0; const LowRank::Part& part : change.parts) {
    for (int rank = 0; rank < part.ranks.count; ++rank) {
      const uint16_t* from = &values[static_cast<size_t>(part.ranks.first + rank) * weight.inputs];
      for (int col = 0; col < weight.inputs; col += kLowRankStep) {
        const size_t step = col / kLowRankStep;
        const size_t tile = step / steps * layer.down_tiles + first_tile + rank / kRankTile;
        std::copy_n(
            from + col, std::min(kLowRankStep, weight.inputs - col),
            out + ((tile * steps + step % steps) * kRankTile + rank % kRankTile) * kLowRankStep);
      }
    }
    first_tile += layer.tiles;
  }
}

// Lane 4g + t has, for row g of each half of a unit, the pairs of ranks from 2t and from 8 + 2t.
void place_up(const PackedLinear& weight, const LowRank& change, const LayerChange& layer,
              DType dtype, uint16_t* out) {
  const std::vector<uint16_t> values = values_of(change.up, dtype);
  for (const LowRank::Part& part : change.parts) {
    for (int row = part.rows.first; row < part.rows.end(); ++row) {
      const uint16_t* from = &values[static_cast<size_t>(row) * change.up.cols + part.ranks.first];
      const size_t at = packed_row(weight.gated, weight.weight_rows, row);
      uint16_t* own = out + at / kChangeCols * layer.tiles * kFragmentValues + at % 8 * 32 +
                      at % kChangeCols / 8 * 4;
      for (int rank = 0; rank < part.ranks.count; ++rank) {
        own[rank / kRankTile * kFragmentValues + rank % 8 / 2 * 8 + rank % kRankTile / 8 * 2 +
            rank % 2] = from[rank];
      }
    }
  }
}

}  // namespace

int low_rank_steps(const PackedLinear& weight) {
  return ceil_div(weight.inputs, kLowRankStep * kLowRankSlices);
}

size_t change_bytes(const PackedLinear& weight, int parts, int rank) {
  const int tiles = ceil_div(rank, kRankTile);
  return bytes_of(weight, parts * tiles, joins_parts(weight) ? parts * tiles : tiles);
}

LayerChange append_change(const PackedLinear& weight, LowRank change, DType dtype,
                          std::vector<std::byte>& image) {
  if (joins_parts(weight)) change.parts = {{{0, weight.weight_rows}, {0, change.down.rows}}};
  LayerChange layer = describe(weight, change.parts);
  layer.down = std::ssize(image);
  layer.up =
      layer.down + static_cast<int64_t>(down_fragments(weight, layer.down_tiles)) * kFragmentBytes;
  image.resize(image.size() + bytes_of(weight, layer.down_tiles, layer.tiles));
  place_down(weight, change, layer, dtype, reinterpret_cast<uint16_t*>(&image[layer.down]));
  place_up(weight, change, layer, dtype, reinterpret_cast<uint16_t*>(&image[layer.up]));
  return layer;
}

}  // namespace warploom::cuda
