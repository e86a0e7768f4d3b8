// `attend` of general.h, and `latent_decode` and `latent_prefill` of latent.h, for every GPU. They
// take the same items, layouts and parameters.
//
// Work:   a persistent grid takes the items, in passes of as many query rows as a block has. A warp
//         holds 16 rows by up to 128 columns, so wider heads have several sides, whose warps each
//         score their own columns and add the scores up through shared memory. All threads copy a
//         tile's values while its keys are scored, and the next keys while the values are weighed.
// Order:  as in attention.h, but a tile is a page or a part of one, and sides add in their order.
// Hazard: a last page holds stale bytes, so keys past a pass's last row arrive as zeros.
#pragma once

#include "cuda/kernels/general.h"
#include "cuda/kernels/latent.h"

namespace warploom::cuda::portable {

struct AttentionTiling {
  int key_cols;
  int value_cols;
  int level;

  constexpr bool values_are_keys() const { return key_cols == kLatentWidth; }

  constexpr int sides() const { return std::max(1, value_cols / 128); }
  // As registers allow, in which Turing also holds a tile that is on its way.
  constexpr int keys() const {
    const bool is_tight = key_cols == kExpandedDim || (key_cols == 128 && level < 80);
    return kPageTokens / (is_tight ? 2 : sides());
  }
  constexpr int threads() const { return sides() == 1 ? 128 : 256; }
  constexpr int rows() const { return threads() / 32 / sides() * 16; }
  constexpr int resident_blocks() const { return sides() > 1 ? 1 : 2; }

  constexpr int key_bytes() const { return 2 * keys() * key_cols; }
  constexpr int value_bytes() const {  // Or the next tile's keys.
    return values_are_keys() ? key_bytes() : 2 * keys() * value_cols;
  }
  constexpr int shared_bytes() const {
    return key_bytes() + value_bytes() + (sides() > 1 ? 4 * threads() * keys() / 2 : 0);
  }
};

// For the segments that a multiprocessor's blocks have merged: 64 floats for each thread.
inline constexpr int kMergedBytes = 256 * 64 * 4;

}  // namespace warploom::cuda::portable
