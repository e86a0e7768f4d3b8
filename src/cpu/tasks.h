// How operations are cut into tasks for the thread pool. One task owns each output and sums it in a
// fixed order, so neither the cut nor the number of threads changes a bit.
#pragma once

#include <algorithm>
#include <cstdint>

#include "base/math.h"
#include "base/thread_pool.h"
#include "cpu/kernels.h"

namespace warploom::cpu {

// Part `index` of [0, count) in `parts` nearly equal parts.
inline Range part_of(int count, int parts, int index) {
  const auto edge = [&](int i) { return static_cast<int>(int64_t{count} * i / parts); };
  return {edge(index), edge(index + 1)};
}

// Calls body(row) for each of `count` rows. A task takes at least `min_rows` neighbouring rows.
template <typename Body>
void for_each_row(ThreadPool& pool, int count, int min_rows, const Body& body) {
  const int tasks = std::min(ceil_div(count, min_rows), 2 * pool.threads());
  pool.run(tasks, [&](int task, int) {
    const Range range = part_of(count, tasks, task);
    for (int row = range.begin; row < range.end; ++row) body(row);
  });
}

}  // namespace warploom::cpu
