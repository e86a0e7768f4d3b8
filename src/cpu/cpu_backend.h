#pragma once

#include <memory>
#include <string>
#include <vector>

#include "backend/backend.h"

namespace warploom {

// Those of "plain", "avx2", "avx512", "avx512_bf16" and "amx" that can run here, in that order.
std::vector<std::string> cpu_instruction_sets();

// Runs the last of them, or none past the one that the variable WARPLOOM_CPU_ISA names.
std::unique_ptr<Backend> make_cpu_backend(const BackendOptions& options);

}  // namespace warploom
