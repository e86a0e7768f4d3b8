// Which of a model's matrices `warploom quantize` converts, and the config that says so.
#pragma once

#include <map>
#include <nlohmann/json_fwd.hpp>
#include <string>

#include "checkpoint/compressed_matrix.h"
#include "layers/model_spec.h"

namespace warploom {

struct CompressedWeight {
  TensorSpec tensor;  // Whole.
  CompressedScheme scheme;
  bool routed = false;
};

using CompressionPlan = std::map<std::string, CompressedWeight>;  // By the model's own names.

// Throws InputError if transformers could not load the result.
CompressionPlan plan_compression(const ModelSpec& model, Quantization quantization);

nlohmann::ordered_json quantization_config_of(const CompressionPlan& plan);

}  // namespace warploom
