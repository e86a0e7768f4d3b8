#pragma once

#include <deque>

#include "scheduler/scheduler.h"

namespace warploom {

using Schedulers = std::deque<Scheduler>;  // One for each replica.

// Which scheduler gets a request. Prompts that begin alike go to the same one, whose cache may have
// their prefix, unless that has a quarter more sequences than the one with the fewest.
int choose_replica(const Schedulers& schedulers, const Request& request);

SchedulerStats summed_stats(const Schedulers& schedulers);

}  // namespace warploom
