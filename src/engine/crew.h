#pragma once

#include <memory>
#include <vector>

#include "engine/orders.h"
#include "engine/worker.h"

namespace warploom {

// Several ranks, from the engine's side. It runs those of its own process.
class Crew {
 public:
  Crew(EngineOptions options, std::shared_ptr<const Model> model);
  ~Crew();
  Crew(const Crew&) = delete;
  Crew& operator=(const Crew&) = delete;

  // In this order. The plan is what all ranks can run; the first rank's error is thrown.
  DevicePlan await_loading();
  void start(const CachePlan& cache);
  std::vector<CachePorts> open_caches();  // Optional. By rank; they must go first.

  // As in Worker.
  void submit(int replica, const Step& step);
  void sample_masked(int replica, std::span<const MaskWord> masks);
  StepResults wait();
  ExpertLoad expert_load() const;
  void each_rank(const std::function<void(Rank&)>& work);  // An EachRank, if all are local.

 private:
  struct Replica {
    int unread = 0;  // Of its steps,
    int asked = 0;   // and of those, with their kWait.
    ExpertLoad load;
  };

  void order(Share ranks, const Message& message);
  void order(int replica, const Message& message);
  void order_and_wait(const Message& message);  // To all ranks, for an empty report of each.
  void ask(int replica);

  EngineOptions options_;
  std::shared_ptr<const Model> model_;
  Mesh mesh_;
  std::vector<Replica> replicas_;
  std::vector<SampleResult> samples_;
  LocalRanks ranks_;  // Last, as they use the rest.
};

}  // namespace warploom
