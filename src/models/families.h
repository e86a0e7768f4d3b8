// Each family turns config.json into a ModelSpec, or refuses what we would compute wrongly.
#pragma once

#include "checkpoint/hf_config.h"
#include "layers/model_spec.h"

namespace warploom {

ModelSpec deepseek_v2(const HfConfig& config);
ModelSpec deepseek_v3(const HfConfig& config);
ModelSpec deepseek_mtp(const HfConfig& config);  // A deepseek_v3's own draft head.
ModelSpec gpt2(const HfConfig& config);
ModelSpec gpt_oss(const HfConfig& config);
ModelSpec llama(const HfConfig& config);
ModelSpec mistral(const HfConfig& config);
ModelSpec mixtral(const HfConfig& config);
ModelSpec qwen2(const HfConfig& config);
ModelSpec qwen3(const HfConfig& config);
ModelSpec qwen3_moe(const HfConfig& config);

}  // namespace warploom
