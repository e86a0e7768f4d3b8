#include "scheduler/replicas.h"

#include <algorithm>
#include <functional>
#include <span>

namespace warploom {

int choose_replica(const Schedulers& schedulers, const Request& request) {
  const auto load = [](const Scheduler& scheduler) {
    const SchedulerStats stats = scheduler.stats();
    return stats.waiting + stats.running;
  };
  uint64_t key = std::hash<std::string>()(request.cache_salt);
  const size_t tokens = std::min<size_t>(request.prompt.size(), kPageTokens);
  for (const TokenId token : std::span(request.prompt).first(tokens)) key = mix_bits(key + token);

  const size_t preferred = key % schedulers.size();
  const auto lightest = std::ranges::min_element(schedulers, {}, load);
  const bool has_room = 4 * load(schedulers[preferred]) <= 5 * load(*lightest);
  return static_cast<int>(has_room ? preferred : lightest - schedulers.begin());
}

SchedulerStats summed_stats(const Schedulers& schedulers) {
  SchedulerStats sum;
  for (const Scheduler& scheduler : schedulers) {
    const auto [waiting, running, pages_in_use, total_pages, steps, preemptions, prompt_tokens,
                queried_tokens, cached_tokens, host_cached_tokens, generated_tokens, drafts,
                draft_tokens, accepted_draft_tokens] = scheduler.stats();
    sum.waiting += waiting;
    sum.running += running;
    sum.pages_in_use += pages_in_use;
    sum.total_pages += total_pages;
    sum.steps += steps;
    sum.preemptions += preemptions;
    sum.prompt_tokens += prompt_tokens;
    sum.queried_tokens += queried_tokens;
    sum.cached_tokens += cached_tokens;
    sum.host_cached_tokens += host_cached_tokens;
    sum.generated_tokens += generated_tokens;
    sum.drafts += drafts;
    sum.draft_tokens += draft_tokens;
    sum.accepted_draft_tokens += accepted_draft_tokens;
  }
  return sum;
}

}  // namespace warploom
