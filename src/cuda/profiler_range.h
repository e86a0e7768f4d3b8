// Names the rest of a scope on a profiler's timeline, in builds with WARPLOOM_NVTX.
#pragma once

#ifdef WARPLOOM_NVTX
#include <nvtx3/nvtx3.hpp>
#endif

namespace warploom::cuda {

#ifdef WARPLOOM_NVTX
using ProfilerRange = nvtx3::scoped_range;
#else
struct ProfilerRange {
  explicit ProfilerRange(const char* /*name*/) {}
};
#endif

}  // namespace warploom::cuda
