// How a persistent grid shares out attention's items.
#pragma once

#include "cuda/kernels/attention.h"

namespace warploom::cuda {

// An item with some of its heads, and the tiles that it covers in this layer.
struct Work {
  AttentionItem item;
  int way;        // Which of its heads.
  int first_key;  // That any of its rows sees.
  int first_tile;
  int end_tile;

  __device__ int last_position() const { return item.first_position + item.rows - 1; }

  // Whether some key of the tile comes after some row, or before its window.
  __device__ bool ends_in(int tile) const {
    return (tile + 1) * kKeyTile - 1 > item.first_position;
  }
  __device__ bool begins_in(int tile, int window) const {
    return tile * kKeyTile <= last_position() - window;
  }
};

// Each item is taken `ways` times. Blocks take the sorted work back and forth, which evens out
// their loads.
class WorkList {
 public:
  __device__ WorkList(const AttentionItems& items, int ways, int window,
                      int segment_tiles = kSegmentTiles)
      : items_(items), ways_(ways), window_(window), segment_tiles_(segment_tiles) {}

  __device__ bool has(int round) const { return index(round) < items_.count * ways_; }

  // A segment that lies behind the window has no tiles.
  __device__ Work operator[](int round) const { return at(index(round)); }
  __device__ Work at(unsigned index) const {
    __builtin_assume(__isGlobal(items_.items));  // Or else it may differ between lanes.
    Work work{items_.items[index / ways_], static_cast<int>(index % ways_)};
    work.first_key = max(0, work.item.first_position + 1 - window_);
    work.first_tile = work.first_key / kKeyTile;
    work.end_tile = work.last_position() / kKeyTile + 1;
    if (work.item.segment != kAllSegments) {
      work.first_tile = max(work.first_tile, work.item.segment * segment_tiles_);
      work.end_tile = min(work.end_tile, (work.item.segment + work.item.segments) * segment_tiles_);
    }
    return work;
  }

  __device__ static unsigned index(int round) {
    return round * gridDim.x + (round % 2 == 0 ? blockIdx.x : gridDim.x - 1 - blockIdx.x);
  }

 private:
  const AttentionItems& items_;
  unsigned ways_;
  int window_;
  int segment_tiles_;
};

}  // namespace warploom::cuda
