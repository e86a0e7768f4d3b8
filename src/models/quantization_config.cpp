#include "models/quantization_config.h"

#include <algorithm>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/error.h"
#include "checkpoint/model_file.h"

namespace warploom {
namespace {

[[noreturn]] void refuse_scheme(const HfConfig& config, std::string_view key,
                                std::string_view reason) {
  config.refuse(key, fmt::format("{}, so use the model's unquantized version, with --quantization "
                                 "fp8 or int8 to make it smaller",
                                 reason));
}

constexpr const char* kOnlyFloat8 = "only FP8 (E4M3) weights are supported";

Scaling read_blocks(const HfConfig& config, std::string_view key) {
  const bool supported = config.is_string(key)
                             ? config.get_string(key) == "128x128"
                             : config.get_ints(key) == std::vector{kFloat8Block, kFloat8Block};
  if (!supported) refuse_scheme(config, key, "only blocks of 128 by 128 are supported");
  return Scaling::kBlocks;
}

// DeepSeek's blocks, or AutoFP8's one scale for a tensor.
Scaling read_fp8(const HfConfig& config) {
  if (config.get_string("fmt", "e4m3") != "e4m3") refuse_scheme(config, "fmt", kOnlyFloat8);
  constexpr const char* kKey = "weight_block_size";
  return config.has(kKey) ? read_blocks(config, kKey) : Scaling::kRows;
}

// The fallbacks are those of compressed-tensors.
Scaling read_group_weights(const HfConfig& weights) {
  if (weights.get_int("num_bits", {1, 64}, 8) != 8) refuse_scheme(weights, "num_bits", kOnlyFloat8);
  if (weights.get_string("type", "int") != "float") refuse_scheme(weights, "type", kOnlyFloat8);
  if (!weights.get_bool("symmetric", true)) {
    refuse_scheme(weights, "symmetric", "zero points are not supported");
  }
  const std::string strategy = weights.get_string("strategy", "tensor");
  if (strategy == "block") return read_blocks(weights, "block_structure");
  if (strategy == "tensor" || strategy == "channel") return Scaling::kRows;
  refuse_scheme(weights, "strategy", "only tensor, channel and block are supported");
}

Scaling read_compressed_tensors(const HfConfig& config) {
  // A sparse model in the dense format merely has zeros among its weights.
  const std::optional<HfConfig> sparsity = config.section("sparsity_config");
  if (sparsity && sparsity->get_string("format", "dense") != "dense") {
    refuse_scheme(*sparsity, "format", "sparse storage is not supported");
  }
  if (config.section("transform_config")) {
    refuse_scheme(config, "transform_config", "rotations and other transforms are not supported");
  }
  // Early versions nest the rest.
  const HfConfig scheme = config.section("quantization_config").value_or(config);
  const std::optional<HfConfig> groups = scheme.section("config_groups");
  if (!groups) return Scaling::kNone;

  Scaling scaling = Scaling::kNone;
  for (const HfConfig& group : groups->sections()) {
    const std::optional<HfConfig> weights = group.section("weights");
    if (!weights) continue;
    scaling = std::max(scaling, read_group_weights(*weights));
    const HfConfig& stored = group.has("format") ? group : scheme;
    const std::string format = stored.get_string("format", "float-quantized");
    if (format != "float-quantized" && format != "naive-quantized" && format != "mixed-precision") {
      refuse_scheme(stored, "format", "only float-quantized and naive-quantized are supported");
    }
  }
  return scaling;
}

Scaling read_modelopt(const HfConfig& config) {
  const HfConfig scheme = config.section("quantization").value_or(config);
  if (!scheme.has("quant_algo")) return read_compressed_tensors(scheme);  // It writes groups too.
  const std::string algorithm = scheme.get_string("quant_algo");
  if (algorithm == "FP8" || algorithm == "FP8_PER_CHANNEL_PER_TOKEN") return Scaling::kRows;
  if (algorithm == "FP8_PB_WO" || algorithm == "fp8_pb_wo") return Scaling::kBlocks;
  refuse_scheme(scheme, "quant_algo",
                "only FP8, FP8_PER_CHANNEL_PER_TOKEN and FP8_PB_WO are supported");
}

Scaling read_method(const HfConfig& config, const char* fallback) {
  const std::string method = config.get_string("quant_method", fallback);
  if (method == "fp8") return read_fp8(config);
  if (method == "compressed-tensors") return read_compressed_tensors(config);
  if (method == "modelopt") return read_modelopt(config);
  if (method == "fbgemm_fp8") return Scaling::kRows;
  refuse_scheme(config, "quant_method",
                "only fp8, compressed-tensors, modelopt, fbgemm_fp8 and in gpt_oss mxfp4 are "
                "supported");
}

}  // namespace

PromisedQuantization read_quantization(const HfConfig& config,
                                       const std::filesystem::path& folder) {
  if (const std::optional<HfConfig> section = config.section("quantization_config")) {
    const bool mxfp4 = section->get_string("quant_method", "") == "mxfp4";
    if (mxfp4 && config.get_string("model_type", "") == "gpt_oss") return {.mxfp4 = true};
    return {read_method(*section, section->has("quant_algo") ? "modelopt" : "")};
  }
  if (const std::optional<HfConfig> section = config.section("compression_config")) {
    return {read_method(*section, "compressed-tensors")};
  }
  const std::filesystem::path modelopt = folder / "hf_quant_config.json";
  return {is_listed(modelopt) ? read_modelopt(HfConfig(modelopt)) : Scaling::kNone};
}

}  // namespace warploom
