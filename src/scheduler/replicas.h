#pragma once

#include <deque>

#include "scheduler/scheduler.h"

namespace warploom {

// Which scheduler gets a request. Prompts that begin alike go to the same one, whose cache may have
// their prefix, unless that has a quarter more sequences than the one with the fewest.
int choose_replica(const std::deque<Scheduler>& schedulers, const Request& request);

SchedulerStats summed_stats(const std::deque<Scheduler>& schedulers);

}  // namespace warploom
