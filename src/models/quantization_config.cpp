#include "models/quantization_config.h"

#include <algorithm>
#include <cctype>
#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/error.h"
#include "checkpoint/model_file.h"

namespace warploom {
namespace {

[[noreturn]] void refuse_scheme(const HfConfig& config, std::string_view key,
                                std::string_view reason) {
  config.refuse(key, fmt::format("{}, so use the model's unquantized version, with --quantization "
                                 "fp8, int8 or int4 to make it smaller",
                                 reason));
}

constexpr const char* kGptqFile = "quantize_config.json";

Scaling read_blocks(const HfConfig& config, std::string_view key) {
  const bool supported = config.is_string(key)
                             ? config.get_string(key) == "128x128"
                             : config.get_ints(key) == std::vector{kFloat8Block, kFloat8Block};
  if (!supported) refuse_scheme(config, key, "only blocks of 128 by 128 are supported");
  return Scaling::kBlocks;
}

// DeepSeek's blocks, or AutoFP8's one scale for a tensor.
Scaling read_fp8(const HfConfig& config) {
  if (config.get_string("fmt", "e4m3") != "e4m3")
    refuse_scheme(config, "fmt", "only E4M3 is supported");
  constexpr const char* kKey = "weight_block_size";
  return config.has(kKey) ? read_blocks(config, kKey) : Scaling::kRows;
}

// 0 for a whole row.
int read_group_size(const HfConfig& config, std::string_view key, int fallback) {
  const int group = config.get_int(key, {-1, 1 << 20}, fallback);
  if (group == -1) return 0;
  if (group > 0 && group % kInt4Unit == 0) return group;
  refuse_scheme(config, key, "a group must be a multiple of 32 inputs, or a whole row");
}

void require_4_bits(const HfConfig& config, std::string_view key) {
  if (config.get_int(key, {1, 64}, 4) != 4) refuse_scheme(config, key, "only 4 bits are supported");
}

// Empty if no key has one. Writers differ in the case of these names.
std::string read_layout(const HfConfig& config, std::initializer_list<const char*> keys,
                        const std::vector<std::string>& supported) {
  std::string layout;
  for (const char* key : keys) {
    if (!config.has(key)) continue;
    layout = config.get_string(key);
    for (char& c : layout) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
    if (std::ranges::count(supported, layout) > 0) continue;
    refuse_scheme(config, key, fmt::format("only {} can be read", fmt::join(supported, " or ")));
  }
  return layout;
}

// AutoAWQ's own file has the short names.
PromisedQuantization read_awq(const HfConfig& config) {
  require_4_bits(config, config.has("bits") ? "bits" : "w_bit");
  read_layout(config, {"version", "format", "checkpoint_format"}, {"gemm"});
  if (config.get_string("backend", "") == "llm-awq") {
    refuse_scheme(config, "backend", "only AutoAWQ's layout is supported");
  }
  const char* key = config.has("group_size") ? "group_size" : "q_group_size";
  return {.int4 = true, .packing = {read_group_size(config, key, 128)}};
}

std::string read_gptq_layout(const HfConfig& config) {
  if (config.is_on("is_marlin_format")) {
    refuse_scheme(config, "is_marlin_format", "Marlin's layout is not supported");
  }
  return read_layout(config, {"format", "checkpoint_format"}, {"gptq", "gptq_v2"});
}

// Older versions of transformers leave the layout out of config.json.
PromisedQuantization read_gptq(const HfConfig& config, const std::filesystem::path& folder) {
  require_4_bits(config, "bits");
  std::string layout = read_gptq_layout(config);
  if (layout.empty() && is_listed(folder / kGptqFile)) {
    layout = read_gptq_layout(HfConfig(folder / kGptqFile));
  }
  return {.int4 = true,
          .reorders = config.is_on("desc_act") && !config.is_on("static_groups"),
          .packing = {read_group_size(config, "group_size", 128), layout != "gptq_v2"}};
}

// Returns the formats that may store them. The fallbacks are those of compressed-tensors.
std::vector<std::string> read_group_weights(const HfConfig& weights,
                                            PromisedQuantization& promised) {
  const int bits = weights.get_int("num_bits", {1, 64}, 8);
  const std::string type = weights.get_string("type", "int");
  const bool integers = type == "int";
  if (!integers && type != "float")
    refuse_scheme(weights, "type", "only int and float are supported");
  if (bits != 8 && (bits != 4 || !integers)) {
    refuse_scheme(weights, "num_bits", "only FP8, INT8 and INT4 weights are supported");
  }
  const int size = weights.get_int("group_size", {-1, 1 << 20}, 0);
  const std::string strategy = weights.get_string("strategy", size > 0   ? "group"
                                                              : size < 0 ? "channel"
                                                                         : "tensor");
  if (bits == 4) {
    if (strategy != "group" && strategy != "channel") {
      refuse_scheme(weights, "strategy", "only group and channel are supported in INT4");
    }
    const std::string order = weights.is_string("actorder") ? weights.get_string("actorder") : "";
    promised.int4 = true;
    promised.reorders = weights.is_on("actorder") && order != "weight" && order != "static";
    if (strategy == "group") promised.packing.group = read_group_size(weights, "group_size", 128);
    return {"pack-quantized"};
  }
  if (!weights.get_bool("symmetric", true)) {
    refuse_scheme(weights, "symmetric", "zero points are not supported in 8 bits");
  }
  const bool by_rows = strategy == "tensor" || strategy == "channel";
  if (integers) {
    if (!by_rows)
      refuse_scheme(weights, "strategy", "only tensor and channel are supported in INT8");
    promised.int8 = true;
    return {"int-quantized", "naive-quantized", "pack-quantized"};
  }
  if (!by_rows && strategy != "block") {
    refuse_scheme(weights, "strategy", "only tensor, channel and block are supported");
  }
  promised.float8 =
      std::max(promised.float8, by_rows ? Scaling::kRows : read_blocks(weights, "block_structure"));
  return {"float-quantized", "naive-quantized"};
}

PromisedQuantization read_compressed_tensors(const HfConfig& config) {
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
  if (!groups) return {};

  PromisedQuantization promised;
  for (const HfConfig& group : groups->sections()) {
    const std::optional<HfConfig> weights = group.section("weights");
    if (!weights) continue;
    const std::vector<std::string> formats = read_group_weights(*weights, promised);
    const HfConfig& stored = group.has("format") ? group : scheme;
    if (stored.get_string("format", "") != "mixed-precision") {
      read_layout(stored, {"format"}, formats);
    }
  }
  return promised;
}

PromisedQuantization read_modelopt(const HfConfig& config) {
  const HfConfig scheme = config.section("quantization").value_or(config);
  if (!scheme.has("quant_algo")) return read_compressed_tensors(scheme);  // It writes groups too.
  const std::string algorithm = scheme.get_string("quant_algo");
  if (algorithm == "FP8" || algorithm == "FP8_PER_CHANNEL_PER_TOKEN") return {Scaling::kRows};
  if (algorithm == "FP8_PB_WO" || algorithm == "fp8_pb_wo") return {Scaling::kBlocks};
  refuse_scheme(scheme, "quant_algo",
                "only FP8, FP8_PER_CHANNEL_PER_TOKEN and FP8_PB_WO are supported");
}

PromisedQuantization read_method(const HfConfig& config, const char* fallback,
                                 const std::filesystem::path& folder) {
  const std::string method = config.get_string("quant_method", fallback);
  if (method == "fp8") return {read_fp8(config)};
  if (method == "awq") return read_awq(config);
  if (method == "gptq") return read_gptq(config, folder);
  if (method == "compressed-tensors") return read_compressed_tensors(config);
  if (method == "modelopt") return read_modelopt(config);
  if (method == "fbgemm_fp8") return {Scaling::kRows};
  refuse_scheme(
      config, "quant_method",
      "only awq, gptq, fp8, compressed-tensors, modelopt, fbgemm_fp8 and in gpt_oss mxfp4 are "
      "supported");
}

}  // namespace

PromisedQuantization read_quantization(const HfConfig& config,
                                       const std::filesystem::path& folder) {
  if (const std::optional<HfConfig> section = config.section("quantization_config")) {
    const bool mxfp4 = section->get_string("quant_method", "") == "mxfp4";
    if (mxfp4 && config.get_string("model_type", "") == "gpt_oss") return {.mxfp4 = true};
    return read_method(*section, section->has("quant_algo") ? "modelopt" : "", folder);
  }
  if (const std::optional<HfConfig> section = config.section("compression_config")) {
    return read_method(*section, "compressed-tensors", folder);
  }
  for (const auto& [file, method] : {std::pair{"hf_quant_config.json", "modelopt"},
                                     {kGptqFile, "gptq"},
                                     {"quant_config.json", "awq"}}) {
    if (is_listed(folder / file)) return read_method(HfConfig(folder / file), method, folder);
  }
  return {};
}

}  // namespace warploom
