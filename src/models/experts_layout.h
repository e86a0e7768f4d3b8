// What the families with routed experts share.
#pragma once

#include <optional>
#include <string_view>

#include "checkpoint/hf_config.h"
#include "layers/model_spec.h"
#include "models/llama_layout.h"

namespace warploom {

// The count is under `key`, or else under `other_key`. `top_k` is what an absent
// `num_experts_per_tok` means.
ExpertsShape read_experts_shape(const HfConfig& config, std::string_view key,
                                std::string_view other_key, int experts, std::optional<int> top_k);

// Those with experts, by `decoder_sparse_step` and `mlp_only_layers`.
std::vector<int> qwen_sparse_layers(const HfConfig& config, int layers);

// The router `path.gate`, and the gated MLPs `path.experts.0` and so on. None has a bias.
ExpertsSpec separate_experts(const WeightPath& path, const ModelShape& shape, GatedMlp mlp,
                             const Routing& routing);

// Turns those into two stacks in each layer where the files have them so.
void take_stacked_experts(const Checkpoint& checkpoint, ModelSpec& model);

}  // namespace warploom
