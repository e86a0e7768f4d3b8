// Compiled once for each instruction set, with WARPLOOM_ISA as its name.
#include <type_traits>

#include "cpu/kernels.h"
#include "cpu/kernels/attention.h"
#include "cpu/kernels/delta_rule.h"
#include "cpu/kernels/latent.h"
#include "cpu/kernels/linear.h"
#include "cpu/kernels/quantize.h"
#include "cpu/kernels/rows.h"

#ifdef __AVX512BF16__
#include "cpu/kernels/linear_amx.h"
#elif defined(__ARM_FEATURE_BF16_VECTOR_ARITHMETIC)
#include "cpu/kernels/linear_bfmmla.h"
#endif

namespace warploom::cpu::WARPLOOM_ISA {
namespace {

template <typename T>
Kernels kernels_for(bool float8_cache) {
  using Wide = Left<T>;  // What FP8 is widened to. It holds every code exactly.
  // MXFP4 is rounded to the dtype, which only FP16's range can notice.
  using WideMx = std::conditional_t<std::is_same_v<T, Float16>, T, Wide>;
  return {.lanes = kLanes,
          .group = kGroup<T>,
          .depth_step = kGroup<T>,
          .input_dtype = std::is_same_v<Wide, BFloat16> ? DType::kBFloat16 : DType::kFloat32,
          .linear = linear<sum_floats<T>>,
          .linear_float8 = linear<sum_float8<Wide>>,
          .linear_int8 = linear<sum_int8<BaseDot>>,
          .linear_int4 = linear<sum_int4<BaseNibbleDot>>,
          .linear_mx = linear<sum_mx<WideMx>>,
          .quantize_row = quantize_row<Wide>,
          .reorder_row = reorder_row,
          .quantize_weights = quantize_weights,
          .normalize_row = normalize_row,
          .add_scaled = add_scaled,
          .multiply_row = multiply_row,
          .cap = cap_values,
          .store = float8_cache ? store_token<Wide, Float8> : store_token<T, T>,
          .attend = float8_cache ? attend<Wide, Float8> : attend<T, T>,
          .store_latent = store_latent<T>,
          .attend_latent = attend_latent<T>,
          .delta_step = delta_step,
          .clean_logits = clean_logits,
          .weigh_logits = weigh_logits};
}

}  // namespace

Kernels make_kernels(const BackendOptions& options, [[maybe_unused]] Extensions extensions) {
  Kernels kernels = options.dtype == DType::kFloat32 ? kernels_for<float>(options.float8_cache)
                    : options.dtype == DType::kFloat16
                        ? kernels_for<Float16>(options.float8_cache)
                        : kernels_for<BFloat16>(options.float8_cache);
#ifdef __AVX2__
  if (extensions.vnni) {
    kernels.linear_int8 = linear<sum_int8<VnniDot>>;
    kernels.linear_int4 = linear<sum_int4<WideNibbleDot<VnniDot>>>;
  }
#endif
#ifdef __AVX512BF16__
  if (extensions.amx) {
    kernels.linear_int8 = linear_with_amx<sum_int8<VnniDot, multiply_int8_with_amx>>;
    if (options.dtype == DType::kBFloat16) {
      kernels.depth_step = kAmxDepth;
      kernels.linear = linear_with_amx<sum_floats<BFloat16, multiply_with_amx>>;
      kernels.linear_float8 = linear_with_amx<sum_float8<BFloat16, multiply_with_amx>>;
      kernels.linear_mx = linear_with_amx<sum_mx<BFloat16, multiply_with_amx>>;
    }
  }
#elif defined(__ARM_FEATURE_BF16_VECTOR_ARITHMETIC)
  if (options.dtype == DType::kBFloat16) {
    kernels.depth_step = kBfmmlaDepth;
    kernels.linear = linear<sum_floats<BFloat16, multiply_with_bfmmla>>;
    kernels.linear_float8 = linear<sum_float8<BFloat16, multiply_with_bfmmla>>;
    kernels.linear_mx = linear<sum_mx<BFloat16, multiply_with_bfmmla>>;
  }
#endif
  return kernels;
}

}  // namespace warploom::cpu::WARPLOOM_ISA
