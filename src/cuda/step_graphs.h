#pragma once

#include <functional>
#include <map>

#include "backend/backend.h"
#include "cuda/attention_plan.h"
#include "cuda/stream.h"

namespace warploom::cuda {

inline constexpr int kRowTile = 128;  // Of a product with two warpgroups.

// A forward pass, captured for two ladders of row counts: of steps that only decode, and of all.
// Kernels read the true count from the device, so a graph's own only sizes its grids and tiles.
class StepGraphs {
 public:
  StepGraphs() = default;
  StepGraphs(Stream& stream, const BackendOptions& options,
             const std::function<void(GraphShape)>& forward);

  const Graph& fitting(GraphShape step) const;  // The smallest that can run it.

 private:
  std::map<GraphShape, Graph> graphs_;
};

}  // namespace warploom::cuda
