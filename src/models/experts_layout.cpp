#include "models/experts_layout.h"

#include <algorithm>

namespace warploom {

ExpertsShape read_experts_shape(const HfConfig& config, std::string_view key,
                                std::string_view other_key, int experts, std::optional<int> top_k) {
  const bool has_other = !config.has(key) && config.has(other_key);
  const int count = config.get_int(has_other ? other_key : key, {1, kMaxExperts}, experts);
  return {count, config.get_int("num_experts_per_tok", {1, std::min(count, kMaxTopK)}, top_k)};
}

ExpertsSpec separate_experts(const WeightPath& path, const ModelShape& shape, GatedMlp mlp,
                             const Routing& routing) {
  const int count = shape.experts.experts;
  ExpertsSpec spec{.router = (path / "gate").projection(count, shape.hidden, /*has_bias=*/false),
                   .routing = routing};
  mlp.bias = false;
  for (int i = 0; i < count; ++i) {
    spec.mlps.push_back(gated_mlp(path / "experts" / i, shape.hidden, mlp));
  }
  return spec;
}

}  // namespace warploom
