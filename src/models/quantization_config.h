// What a checkpoint's configs say about how its weights are quantized.
#pragma once

#include <filesystem>

#include "backend/quantization.h"
#include "checkpoint/checkpoint.h"
#include "checkpoint/hf_config.h"

namespace warploom {

struct PromisedQuantization {
  Scaling float8 = Scaling::kNone;  // How the FP8 weights are scaled, if there are any.
  bool mxfp4 = false;               // Of gpt-oss's experts.
  bool int8 = false;
  bool int4 = false;
  bool reorders = false;  // The inputs of an INT4 group are not neighbours.
  PackingRules packing;
};

// Throws InputError for any other quantization. Which modules are quantized is for their tensors to
// say, so the lists of targets and exclusions are not read; nor are the schemes of inputs and
// cache, which we choose.
PromisedQuantization read_quantization(const HfConfig& config, const std::filesystem::path& folder);

}  // namespace warploom
