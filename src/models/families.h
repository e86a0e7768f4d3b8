// Each family turns config.json into a ModelSpec, or refuses what we would compute wrongly.
#pragma once

#include "checkpoint/hf_config.h"
#include "layers/model_spec.h"

namespace warploom {

ModelSpec deepseek_v2(const HfConfig& config);
ModelSpec deepseek_v3(const HfConfig& config);
ModelSpec deepseek_mtp(const HfConfig& config);  // A deepseek_v3's own draft head.
ModelSpec gemma2(const HfConfig& config);
ModelSpec gemma3(const HfConfig& config);
ModelSpec gemma4(const HfConfig& config);
ModelSpec gemma4_unified(const HfConfig& config);
ModelSpec gpt2(const HfConfig& config);
ModelSpec gpt_oss(const HfConfig& config);
ModelSpec llama(const HfConfig& config);
ModelSpec mistral(const HfConfig& config);
ModelSpec mixtral(const HfConfig& config);
ModelSpec phi3(const HfConfig& config);
ModelSpec qwen2(const HfConfig& config);
ModelSpec qwen3(const HfConfig& config);
ModelSpec qwen3_5(const HfConfig& config);
ModelSpec qwen3_5_moe(const HfConfig& config);
ModelSpec qwen3_moe(const HfConfig& config);
ModelSpec qwen3_next(const HfConfig& config);

// Where a multimodal model keeps the settings of its text model. Any other is its own.
HfConfig text_config(const HfConfig& config);
// Chooses the family.
ModelSpec describe(const HfConfig& config);

}  // namespace warploom
