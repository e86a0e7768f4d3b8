#pragma once

#include "models/llama_layout.h"

namespace warploom {

// What every Gemma has: Llama's layout with a scaled embedding, GELU, and a norm after each block
// too. `layout` gives the defaults that differ between them.
ModelSpec gemma_layout(const HfConfig& config, LlamaLayout& layout);

}  // namespace warploom
