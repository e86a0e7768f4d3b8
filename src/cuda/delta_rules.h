// Owns the recurrent states, and launches the kernels of the delta rule over them.
#pragma once

#include "backend/backend.h"
#include "cuda/attention_plan.h"
#include "cuda/region.h"
#include "cuda/stream.h"

namespace warploom::cuda {

// The arguments of Backend::delta_rule.
struct DeltaCall {
  const DeltaRule& layer;
  const Matrix& inputs;
  const Matrix& gates;
  const Matrix& out;
};

class DeltaRules {
 public:
  static constexpr int kLayerLaunches = 5;  // At most.

  // Throws InputError for a shape that the kernels cannot run.
  static void check(const DeltaShape& shape);
  // What it takes besides the states. It needs no GPU.
  static size_t scratch_bytes(const BackendOptions& options);

  DeltaRules(Stream& stream, const BackendOptions& options, int states, Region& region);

  CacheMemory memory() const;
  void launch(Stream& stream, const DeviceStep* step, GraphShape graph,
              const DeltaCall& call) const;

 private:
  std::byte* states_of(int layer) const;

  BackendOptions options_;
  // Both are in the region.
  std::byte* states_;   // [states, layers, key_heads]
  std::byte* records_;  // Those of the key heads, then those of the value heads.
};

}  // namespace warploom::cuda
