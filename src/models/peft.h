// LoRA adapters as the PEFT library saves them.
#pragma once

#include <filesystem>

#include "layers/model_spec.h"
#include "layers/placements.h"

namespace warploom {

// Throws InputError, by name, for whatever does not fit the model or would be computed wrongly.
AdapterWeights open_adapter(const std::filesystem::path& folder, const ModelSpec& model,
                            int max_rank);

}  // namespace warploom
