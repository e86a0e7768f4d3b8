// Compiled once for each instruction set, with WARPLOOM_ISA as its name.
#include <type_traits>

#include "cpu/kernels.h"
#include "cpu/kernels/attention.h"
#include "cpu/kernels/linear.h"
#include "cpu/kernels/rows.h"

namespace warploom::cpu::WARPLOOM_ISA {
namespace {

template <typename Stored, typename In = float, typename Weight = Stored>
Kernels kernels_for() {
  constexpr bool kPairs = std::is_same_v<In, BFloat16Pair>;
  constexpr int kGroup = kPairs ? 2 : 1;
  return {.lanes = kLanes,
          .group = kGroup,
          .input_dtype = kPairs ? DType::kBFloat16 : DType::kFloat32,
          .linear = linear<In, Weight, kGroup>,
          .add_norm = add_norm,
          .store = store_token<Stored>,
          .attend = attend<Stored>,
          .clean_logits = clean_logits,
          .weigh_logits = weigh_logits};
}

}  // namespace

Kernels make_kernels(DType dtype) {
  if (dtype == DType::kFloat32) return kernels_for<float>();
  if (dtype == DType::kFloat16) return kernels_for<Float16>();
#ifdef __AVX512BF16__
  return kernels_for<BFloat16, BFloat16Pair, BFloat16Pair>();
#else
  return kernels_for<BFloat16>();
#endif
}

}  // namespace warploom::cpu::WARPLOOM_ISA
