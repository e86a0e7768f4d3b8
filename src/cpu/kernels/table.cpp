// Compiled once for each instruction set, with WARPLOOM_ISA as its name.
#include <type_traits>

#include "cpu/kernels.h"
#include "cpu/kernels/attention.h"
#include "cpu/kernels/linear.h"
#include "cpu/kernels/rows.h"

namespace warploom::cpu::WARPLOOM_ISA {
namespace {

template <typename T>
Kernels kernels_for() {
  return {.lanes = kLanes,
          .group = kGroup<T>,
          .input_dtype = std::is_same_v<Left<T>, BFloat16> ? DType::kBFloat16 : DType::kFloat32,
          .linear = linear<T>,
          .add_norm = add_norm,
          .store = store_token<T>,
          .attend = attend<T>,
          .clean_logits = clean_logits,
          .weigh_logits = weigh_logits};
}

}  // namespace

Kernels make_kernels(DType dtype) {
  if (dtype == DType::kFloat32) return kernels_for<float>();
  return dtype == DType::kFloat16 ? kernels_for<Float16>() : kernels_for<BFloat16>();
}

}  // namespace warploom::cpu::WARPLOOM_ISA
