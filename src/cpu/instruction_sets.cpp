#include <fmt/ranges.h>

#if defined(__x86_64__) && defined(__linux__)
#include <sys/syscall.h>
#include <unistd.h>
#elif defined(__aarch64__)
#include <sys/auxv.h>
#endif

#include <cstdlib>
#include <string>
#include <vector>

#include "base/error.h"
#include "cpu/cpu_backend.h"
#include "cpu/kernels.h"

namespace warploom {
namespace cpu {
namespace {

// Each set needs those before it. The features match the compiler flags in CMakeLists.txt.
#ifdef __aarch64__

std::vector<InstructionSet> instruction_sets() {
  // A processor with dot products has all of Armv8.2.
  const bool has_dot = (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0;
  const bool has_bf16 = has_dot && (getauxval(AT_HWCAP2) & HWCAP2_BF16) != 0;
  return {{"neon", "NEON", true, neon::make_kernels},
          {"neon_dot", "NEON DotProd", has_dot, neon_dot::make_kernels},
          {"neon_bf16", "NEON BF16", has_bf16, neon_bf16::make_kernels}};
}

#else

// Linux lets a process use AMX's registers only once it has asked.
[[maybe_unused]] bool request_amx() {
#if defined(__x86_64__) && defined(__linux__)
  constexpr int kRequestPermission = 0x1023;  // ARCH_REQ_XCOMP_PERM
  constexpr int kTileData = 18;               // XFEATURE_XTILEDATA
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}

std::vector<InstructionSet> instruction_sets() {
  std::vector<InstructionSet> sets = {{"plain", "plain C++", true, plain::make_kernels}};
#ifdef __x86_64__
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
                        __builtin_cpu_supports("f16c");
  const bool has_avx512 = has_avx2 && __builtin_cpu_supports("avx512f") &&
                          __builtin_cpu_supports("avx512bw") &&
                          __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  const bool has_vnni = has_avx512 && __builtin_cpu_supports("avx512vnni");
  const bool has_bf16 = has_vnni && __builtin_cpu_supports("avx512bf16");
  const bool has_amx = has_bf16 && __builtin_cpu_supports("amx-bf16") &&
                       __builtin_cpu_supports("amx-int8") && request_amx();
  // VNNI changes no bit, so it is no set of its own. The processor's best set takes it; the lesser
  // ones run as they would on a processor that has nothing more.
  const Extensions with_avx2{.vnni = !has_avx512 && __builtin_cpu_supports("avxvnni")};
  const Extensions with_avx512{.vnni = has_vnni && !has_bf16};
  sets.push_back({"avx2", "AVX2", has_avx2, avx2::make_kernels, with_avx2});
  sets.push_back({"avx512", "AVX-512", has_avx512, avx512::make_kernels, with_avx512});
  sets.push_back(
      {"avx512_bf16", "AVX-512 BF16", has_bf16, avx512_bf16::make_kernels, {.vnni = true}});
  sets.push_back({"amx", "AMX", has_amx, avx512_bf16::make_kernels, {.vnni = true, .amx = true}});
#endif
  return sets;
}

#endif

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
