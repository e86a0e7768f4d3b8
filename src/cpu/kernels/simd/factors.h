// A factor is four bytes of a product's left operand, which multiply every lane of the right one: a
// float, two BF16 or four INT8. x86 loads each into all lanes. Arm multiplies by any one lane of a
// register, so one load there serves kFactorsPerLoad steps.
#pragma once

#include <type_traits>

#include "cpu/kernels/simd.h"

namespace warploom::cpu::WARPLOOM_ISA {

#ifdef __aarch64__

inline constexpr int kFactorsPerLoad = kLanes;

template <typename Vector>
struct Factor {
  Vector vector;
  int lane;  // A constant, once the loops are unrolled.

  operator Vector() const { return Vector{vector[lane], vector[lane], vector[lane], vector[lane]}; }
};

// The one at `index`, of the kCount that lie at `from`. The compiler merges their equal loads.
template <typename Vector, int kCount>
Factor<Vector> load_factor(const void* from, int index) {
  using Scalar = std::remove_reference_t<decltype(Vector{}[0])>;
  if constexpr (kCount == 1) {
    return {read_bytes<Scalar>(from) - Vector{}, 0};
  } else {
    static_assert(kCount % kLanes == 0);
    auto vector = read_bytes<Vector>(static_cast<const Scalar*>(from) + index / kLanes * kLanes);
    asm("" : "+w"(vector));  // Or GCC loads each float alone.
    return {vector, index % kLanes};
  }
}

// Returns use.operator()<lane>(), since an intrinsic takes its lane only as a constant expression.
template <typename Use>
[[gnu::always_inline]] inline auto with_lane(int lane, const Use& use) {
  return lane == 0   ? use.template operator()<0>()
         : lane == 1 ? use.template operator()<1>()
         : lane == 2 ? use.template operator()<2>()
                     : use.template operator()<3>();
}

#else

inline constexpr int kFactorsPerLoad = 1;

template <typename Vector>
using Factor = Vector;

template <typename Vector, int kCount>
Vector load_factor(const void* from, int index) {
  using Scalar = std::remove_reference_t<decltype(Vector{}[0])>;
  return read_bytes<Scalar>(static_cast<const Scalar*>(from) + index) - Vector{};
}

#endif

}  // namespace warploom::cpu::WARPLOOM_ISA
