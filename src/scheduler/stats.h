#pragma once

#include <cstdint>

namespace warploom {

struct SchedulerStats {
  int waiting = 0;
  int running = 0;
  int pages_in_use = 0;  // By sequences; pages kept only for prefix reuse do not count.
  int total_pages = 0;   // Of kPageTokens tokens each.
  int64_t steps = 0;
  int64_t preemptions = 0;
  int64_t prompt_tokens = 0;  // Counted at a request's first admission.
  int64_t queried_tokens =
      0;                      // Of those, looked up in the prefix cache: all, or none if it is off.
  int64_t cached_tokens = 0;  // Of those, found there.
  int64_t host_cached_tokens = 0;  // Brought back from the host tier, also after a preemption.
  int64_t generated_tokens = 0;
  int64_t drafts = 0;  // Times that a step checked some tokens of a sequence.
  int64_t draft_tokens = 0;
  int64_t accepted_draft_tokens = 0;
};

}  // namespace warploom
