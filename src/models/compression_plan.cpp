#include "models/compression_plan.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>
#include <vector>

#include "base/error.h"
#include "checkpoint/rounding.h"

namespace warploom {
namespace {

using OrderedJson = nlohmann::ordered_json;

constexpr const char* kConvertWhileLoading =
    "pass --quantization to run or serve, which convert it while it loads";

std::set<std::string> routed_weights(const ModelSpec& model) {
  std::set<std::string> names;
  for (const LayerSpec& layer : model.layers) {
    if (!layer.experts) continue;
    for (const MlpSpec& mlp : layer.experts->mlps) {
      names.insert({mlp.up.weight.name, mlp.down.weight.name});
      if (mlp.gate) names.insert(mlp.gate->weight.name);
    }
  }
  return names;
}

// transformers reads all experts by one scheme, and reads no zero points of theirs.
void unify_experts(CompressionPlan& plan) {
  bool narrow = false;
  for (const auto& [name, weight] : plan)
    narrow |= weight.routed && weight.scheme.group == kInt4Unit;
  for (auto& [name, weight] : plan) {
    if (!weight.routed) continue;
    weight.scheme.symmetric = true;
    if (narrow) weight.scheme.group = kInt4Unit;
  }
}

// Patterns for a scheme's modules. They leave open what comes before the text model, as the files
// and each loader name that differently.
std::vector<std::string> targets_of(const CompressionPlan& plan, const CompressedScheme& scheme) {
  constexpr std::string_view kLayers = "model.layers.";
  constexpr std::string_view kExperts = "experts";
  std::map<std::string, std::set<int>> layers;  // By the pattern of what follows the number.
  for (const auto& [name, weight] : plan) {
    if (weight.scheme != scheme) continue;
    std::string rest = name.substr(kLayers.size(), name.rfind('.') - kLayers.size());
    const int layer = std::stoi(rest);
    std::string pattern;
    for (size_t dot = rest.find('.'); dot != std::string::npos;) {
      const size_t next = rest.find('.', dot + 1);
      const bool is_index = weight.routed && pattern.ends_with(kExperts);
      pattern += "\\." + (is_index ? "\\d+" : rest.substr(dot + 1, next - dot - 1));
      dot = next;
    }
    layers[pattern].insert(layer);
  }
  std::vector<std::string> targets;
  targets.reserve(layers.size());
  for (const auto& [pattern, numbers] : layers) {
    targets.push_back(fmt::format(R"(re:(.*\.)?(model|language_model)\.layers\.({}){}$)",
                                  fmt::join(numbers, "|"), pattern));
  }
  return targets;
}

const char* format_of(const CompressedScheme& scheme) {
  if (scheme.packed) return "pack-quantized";
  return scheme.quantization == Quantization::kFloat8 ? "float-quantized" : "int-quantized";
}

OrderedJson group_of(const CompressionPlan& plan, const CompressedScheme& scheme) {
  const bool int4 = scheme.quantization == Quantization::kInt4;
  OrderedJson weights = {{"num_bits", int4 ? 4 : 8},
                         {"type", scheme.quantization == Quantization::kFloat8 ? "float" : "int"},
                         {"symmetric", scheme.symmetric},
                         {"strategy", int4 ? "group" : "channel"},
                         {"dynamic", false}};
  OrderedJson inputs;
  if (int4) weights["group_size"] = scheme.group;
  if (!scheme.packed) {
    inputs = weights;
    inputs["strategy"] = "token";
    inputs["dynamic"] = true;
  }
  return {{"targets", targets_of(plan, scheme)},
          {"weights", weights},
          {"input_activations", inputs},
          {"format", format_of(scheme)}};
}

}  // namespace

CompressionPlan plan_compression(const ModelSpec& model, Quantization quantization) {
  const std::set<std::string> routed = routed_weights(model);
  // transformers reads experts of integers only from words.
  const bool packed = quantization == Quantization::kInt4 ||
                      (quantization == Quantization::kInt8 && !routed.empty());
  CompressionPlan plan;
  for (const TensorSpec& part : layer_matrices(model)) {
    CompressedWeight weight{part.whole(), {quantization, packed}, routed.contains(part.name)};
    const int cols = weight.tensor.cols;
    if (part.part || part.kind != TensorSpec::Kind::kMatrix) {
      throw InputError("{} is stored {}, and compressed-tensors has no form for that; {}",
                       part.name, part.part ? "with all experts in one tensor" : "transposed",
                       kConvertWhileLoading);
    }
    if (quantization == Quantization::kInt4) {
      const std::optional<Int4Form> form = int4_form_for(cols, cols);
      if (!form && weight.routed) {
        throw InputError(
            "{} has {} inputs, and experts in int4 need a multiple of {}; use fp8 or int8",
            part.name, cols, kInt4Unit);
      }
      if (!form) continue;
      weight.scheme.group = form->group;
      weight.scheme.symmetric = false;
    }
    plan.emplace(part.name, weight);
  }
  if (plan.empty()) {
    throw InputError("no matrix has a multiple of {} inputs, which int4 needs; use fp8 or int8",
                     kInt4Unit);
  }
  unify_experts(plan);
  return plan;
}

OrderedJson quantization_config_of(const CompressionPlan& plan) {
  // transformers gives the experts the first scheme whose targets mention any, even shared ones.
  std::vector<CompressedScheme> schemes;
  for (const bool routed : {true, false}) {
    for (const auto& [name, weight] : plan) {
      if (weight.routed == routed && std::ranges::count(schemes, weight.scheme) == 0) {
        schemes.push_back(weight.scheme);
      }
    }
  }
  OrderedJson groups;
  for (size_t i = 0; i < schemes.size(); ++i) {
    groups[fmt::format("group_{}", i)] = group_of(plan, schemes[i]);
  }
  return {{"quant_method", "compressed-tensors"},      {"format", format_of(schemes.front())},
          {"quantization_status", "compressed"},       {"config_groups", groups},
          {"ignore", OrderedJson::array({"lm_head"})}, {"kv_cache_scheme", nullptr}};
}

}  // namespace warploom
