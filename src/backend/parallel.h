// How a model is spread over ranks.
#pragma once

#include <cstdint>

#include "base/math.h"
#include "comm/group.h"

namespace warploom {

// Ranks count through a stage's tensor ranks, then through a replica's stages, then the replicas.
struct Parallelism {
  int tensor = 1;
  int pipeline = 1;
  int data = 1;
  // A stage's ranks, in all replicas, each hold some experts whole. Otherwise a tensor rank holds a
  // part of every expert.
  bool experts = false;

  constexpr int replica_ranks() const { return tensor * pipeline; }
  constexpr int ranks() const { return replica_ranks() * data; }
  constexpr int rank_of(int replica, int stage, int tensor_index) const {
    return (replica * pipeline + stage) * tensor + tensor_index;
  }
};

// One rank's groups.
struct Peers {
  Group tensor;    // They have the same rows, and each a part of every layer.
  Group pipeline;  // They have the same steps, and each some of the layers.
  Group experts;   // Whole tensor groups, unless it is of one rank.
};

struct Share {
  int first = 0;
  int count = 0;

  constexpr int end() const { return first + count; }
  constexpr Share times(int unit) const { return {first * unit, count * unit}; }
};

// One of `parts` nearly equal parts. The first are the largest.
constexpr Share share_of(int count, int parts, int index) {
  const auto edge = [&](int64_t i) {
    return static_cast<int>(ceil_div<int64_t>(count * i, parts));
  };
  return {edge(index), edge(index + 1) - edge(index)};
}

inline Share share_of(int count, const Group& group) {
  return share_of(count, group.size(), group.index());
}

// Likewise, but from a multiple of `unit`, a power of two that shrinks until each part has one.
constexpr Share columns_of(int width, int parts, int index, int unit = 32) {
  while (unit > 1 && width / unit < parts) unit /= 2;
  Share share = share_of(width / unit, parts, index).times(unit);
  if (index == parts - 1) share.count = width - share.first;
  return share;
}

}  // namespace warploom
