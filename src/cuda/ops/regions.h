// The memory behind `warploom.memory`. Any thread may call these.
#pragma once

#include "cuda/ops/abi.h"

namespace warploom {

void run_on_region(const RegionCall& call);
void* allocate_in_region(size_t bytes, int gpu);
void free_in_region(void* memory);

}  // namespace warploom
