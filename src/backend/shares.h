// Dividing rows, columns and experts among ranks, as host and device code both do.
#pragma once

#include "base/math.h"

namespace warploom {

struct Share {
  int first = 0;
  int count = 0;

  constexpr int end() const { return first + count; }
  constexpr bool contains(int one) const { return one >= first && one < end(); }
  constexpr Share times(int unit) const { return {first * unit, count * unit}; }
};

// One of `parts` nearly equal parts. None is larger than the first.
constexpr Share share_of(int count, int parts, int index) {
  const auto edge = [&](int i) { return ceil_div(count * i, parts); };
  return {edge(index), edge(index + 1) - edge(index)};
}

// The part that has this one of `count`.
constexpr int holder_of(int one, int count, int parts) { return one * parts / count; }

// A tensor rank's KV heads. More ranks than heads are a multiple of them, and hold copies.
constexpr Share kv_heads_of(int heads, int ranks, int index) {
  return ranks > heads ? Share{index / (ranks / heads), 1} : share_of(heads, ranks, index);
}

// As `share_of`, but from a multiple of `unit`, a power of two that shrinks until each part has
// one.
constexpr Share columns_of(int width, int parts, int index, int unit = 32) {
  while (unit > 1 && width / unit < parts) unit /= 2;
  Share share = share_of(width / unit, parts, index).times(unit);
  if (index == parts - 1) share.count = width - share.first;
  return share;
}

}  // namespace warploom
