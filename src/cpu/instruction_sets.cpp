#include <fmt/ranges.h>

#include <cstdlib>
#include <string>
#include <vector>

#include "base/error.h"
#include "cpu/cpu_backend.h"
#include "cpu/kernels.h"

namespace warploom {
namespace cpu {
namespace {

// Each needs those before it. The features match the compiler flags in CMakeLists.txt.
std::vector<InstructionSet> instruction_sets() {
  std::vector<InstructionSet> sets = {{"plain", "plain C++", true, plain::make_kernels}};
#ifdef __x86_64__
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
                        __builtin_cpu_supports("f16c");
  const bool has_avx512 = has_avx2 && __builtin_cpu_supports("avx512f") &&
                          __builtin_cpu_supports("avx512bw") &&
                          __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  const bool has_bf16 = has_avx512 && __builtin_cpu_supports("avx512bf16");
  sets.push_back({"avx2", "AVX2", has_avx2, avx2::make_kernels});
  sets.push_back({"avx512", "AVX-512", has_avx512, avx512::make_kernels});
  sets.push_back({"avx512_bf16", "AVX-512 BF16", has_bf16, avx512_bf16::make_kernels});
#endif
  return sets;
}

}  // namespace

InstructionSet choose_instruction_set() {
  const char* variable = std::getenv("WARPLOOM_CPU_ISA");
  const std::string_view cap = variable != nullptr ? variable : "";
  InstructionSet best{};
  for (const InstructionSet& set : instruction_sets()) {
    if (set.available) best = set;
    if (set.name == cap) return best;
  }
  if (!cap.empty()) {
    throw InputError("WARPLOOM_CPU_ISA is '{}'; unset it, or choose one of {}", cap,
                     fmt::join(cpu_instruction_sets(), ", "));
  }
  return best;
}

}  // namespace cpu

std::vector<std::string> cpu_instruction_sets() {
  std::vector<std::string> names;
  for (const cpu::InstructionSet& set : cpu::instruction_sets()) {
    if (set.available) names.emplace_back(set.name);
  }
  return names;
}

}  // namespace warploom
