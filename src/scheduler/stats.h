#pragma once

#include <cstdint>

namespace warploom {

struct SchedulerStats {
  int waiting = 0;
  int running = 0;
  int pages_in_use = 0;  // By sequences; pages kept only for prefix reuse do not count.
  int64_t steps = 0;
  int64_t preemptions = 0;
  int64_t cached_tokens = 0;  // Of prompts, at their first admission.
};

}  // namespace warploom
