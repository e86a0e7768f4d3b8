#pragma once

#include <memory>
#include <string>
#include <vector>

#include "backend/memory_use.h"

namespace warploom {

// Those of "plain", "avx2", "avx512", "avx512_bf16" and "amx" that can run here, in that order. On
// Arm64, those of "neon", "neon_dot" and "neon_bf16".
std::vector<std::string> cpu_instruction_sets();

// Runs the last of them, or none past the one that the variable WARPLOOM_CPU_ISA names.
std::unique_ptr<MeteredBackend> make_cpu_backend(const BackendOptions& options);
// The same for start-up alone. It reads no matrix, so its memory never becomes resident.
std::unique_ptr<MeteredBackend> make_cpu_sizer(const BackendOptions& options);

}  // namespace warploom
