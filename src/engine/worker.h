#pragma once

#include <functional>
#include <span>

#include "backend/experts.h"
#include "backend/step.h"

namespace warploom {

class Rank;

// With no step in flight: does the work on all ranks at once, and throws the first one's error.
using EachRank = std::function<void(const std::function<void(Rank&)>& work)>;

struct StepResults {
  int replica = 0;
  std::span<const SampleResult> samples;
};

// What runs steps: one back end with its model, or a crew of ranks. The members are as in Backend,
// for each replica.
struct Worker {
  int steps_in_flight = 1;
  int replicas = 1;
  bool in_lockstep = false;  // No replica's step ends unless all have one.
  std::function<void(int replica, const Step&)> submit;
  std::function<void(int replica, std::span<const MaskWord>)> sample_masked;
  std::function<StepResults()> wait;  // For whichever replica ends its oldest step first.
  std::function<ExpertLoad()> expert_load;
};

}  // namespace warploom
