#pragma once

#include <memory>

#include "engine/memory_plan.h"

namespace warploom {

// What a rank can run. The members that are not explained are as in Backend.
struct RankPlan {
  DType dtype = DType::kBFloat16;
  DType cache_dtype = DType::kBFloat16;
  StepLimits limits{};
  AdapterLimits adapters;
  CachePlan cache;  // The most that it has room for.
  int steps_in_flight = 1;
  int prompt_context_tokens = 0;
  int row_tile = 1;
  int draft_rows = 0;
};

// A model, or one rank's shard of it, on a device.
class Rank {
 public:
  // Chooses the device and whatever else the options leave open, and loads the weights.
  Rank(const EngineOptions& options, const Model& model, const Peers& peers, int local_rank);

  const RankPlan& plan() const { return plan_; }
  void start(int pages);
  Backend& backend() const { return *backend_; }
  const Placements& placements() const { return decoder_->placements(); }

 private:
  std::unique_ptr<Backend> backend_;
  std::unique_ptr<Decoder> decoder_;
  RankPlan plan_;
};

}  // namespace warploom
