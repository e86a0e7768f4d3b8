// What a checkpoint's configs say about how its weights are quantized.
#pragma once

#include <filesystem>

#include "backend/quantization.h"
#include "checkpoint/hf_config.h"

namespace warploom {

// How the FP8 weights are scaled, or Scaling::kNone if the configs promise none. Throws InputError
// for any other quantization. Which modules are in FP8 is for their tensors to say, so the lists of
// targets and exclusions are not read; nor are the schemes of inputs and cache, which we choose.
Scaling read_quantization(const HfConfig& config, const std::filesystem::path& folder);

}  // namespace warploom
