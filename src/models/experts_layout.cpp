#include "models/experts_layout.h"

#include <algorithm>

#include "base/error.h"
#include "models/settings.h"

namespace warploom {

ExpertsShape read_experts_shape(const HfConfig& config, std::string_view key,
                                std::string_view other_key, int experts, std::optional<int> top_k) {
  const bool has_other = !config.has(key) && config.has(other_key);
  const int count = config.get_int(has_other ? other_key : key, {1, kMaxExperts}, experts);
  return {count, config.get_int("num_experts_per_tok", {1, std::min(count, kMaxTopK)}, top_k)};
}

std::vector<int> qwen_sparse_layers(const HfConfig& config, int layers) {
  const int period = config.get_int("decoder_sparse_step", kLayersRange, 1);
  const std::vector<int> dense = config.get_ints("mlp_only_layers");
  std::vector<int> sparse;
  for (int i = period - 1; i < layers; i += period) {
    if (std::ranges::count(dense, i) == 0) sparse.push_back(i);
  }
  return sparse;
}

ExpertsSpec separate_experts(const WeightPath& path, const ModelShape& shape, GatedMlp mlp,
                             const Routing& routing) {
  const int count = shape.experts.experts;
  ExpertsSpec spec{.router = (path / "gate").projection(count, shape.hidden, /*has_bias=*/false),
                   .routing = routing,
                   .module = (path / "experts").name()};
  mlp.bias = false;
  for (int i = 0; i < count; ++i) {
    spec.mlps.push_back(gated_mlp(path / "experts" / i, shape.hidden, mlp));
  }
  return spec;
}

void take_stacked_experts(const Checkpoint& checkpoint, ModelSpec& model) {
  for (LayerSpec& layer : model.layers) {
    if (!layer.experts || layer.experts->module.empty()) continue;
    std::vector<MlpSpec>& mlps = layer.experts->mlps;
    const auto stacked = [&](const char* name, int rows, int cols, int slice) {
      return TensorSpec{(WeightPath(layer.experts->module) / name).name(),
                        TensorSpec::Kind::kMatrix, rows, cols,
                        TensorPart{slice, static_cast<int>(mlps.size())}};
    };
    if (const TensorSpec packed = stacked("gate_up_proj_packed", 0, 0, 0);
        checkpoint.holds(packed)) {
      throw InputError(
          "{} holds quantized experts in one stack; choose a copy of the model that has a tensor "
          "for each expert",
          packed.name);
    }
    if (!checkpoint.holds(stacked("gate_up_proj", 0, 0, 0))) continue;
    for (int index = 0; MlpSpec& mlp : mlps) {
      const int width = mlp.up.weight.rows;
      const TensorSpec halves = stacked("gate_up_proj", 2 * width, model.shape.hidden, index);
      mlp.gate = {halves.with_rows({0, width})};
      mlp.up = {halves.with_rows({width, width})};
      mlp.down = {stacked("down_proj", model.shape.hidden, width, index++)};
    }
  }
}

}  // namespace warploom
