// A stand-in for libcuda.so.1 on host memory. It checks our own arithmetic and bookkeeping, and
// proves nothing about a real driver or kernel.
//
// Fresh memory holds garbage, work waits until its stream is synchronized, a thread needs a current
// context, and each side of a copy must lie within one allocation. Allocations follow each other.
#pragma once

#include <cstddef>
#include <cstdint>

namespace warploom::cuda {

struct StandIn {
  size_t used_bytes = 0;
  size_t limit_bytes = SIZE_MAX;
  bool runs_short_late = false;  // In cuMemSetAccess, and not in cuMemCreate.
};

StandIn& stand_in();

}  // namespace warploom::cuda
