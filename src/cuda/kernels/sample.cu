#include "cuda/kernels/sample.h"
#include "cuda/kernels/values.cuh"

namespace warploom::cuda {
namespace {

static_assert(kMaxLogitBiases <= kSampleThreads);

using Wide = unsigned long long;  // The 64-bit type of CUDA's intrinsics.

// NaN becomes minus infinity, and -0 becomes 0.
__device__ float canonical(float logit) { return fmaxf(logit, -INFINITY) + 0.0F; }

// Integers in the order of the floats, all above 0.
__device__ uint32_t key_of(float value) {
  const uint32_t bits = __float_as_uint(value);
  return bits >> 31 != 0 ? ~bits : bits | 0x80000000;
}

// A value and its token, ordered by value and then by falling id. 0 is below all of them.
__device__ Wide candidate(float value, TokenId token) {
  return Wide{key_of(value)} << 32 | static_cast<uint32_t>(~token);
}

__device__ TokenId token_of(Wide candidate) { return ~static_cast<TokenId>(candidate); }

__device__ float value_of(Wide candidate) {
  const uint32_t key = candidate >> 32;
  return __uint_as_float(key >> 31 != 0 ? key & 0x7fffffff : ~key);
}

struct Logits {
  static constexpr int kSweep = 4 * kSampleThreads;  // A thread has four tokens of each.

  const float* values;
  int count;
  const SamplingParams& params;
  const TokenCount* counts;  // Null: without penalties.
  const MaskWord* masks;
  int mask_start;  // In words, which takes one register less than a pointer. Negative: no mask.

  // Calls visit(logit, token) for this thread's share, always in the same order.
  template <int kInFlight = 2, typename Visit>
  __device__ void for_each(Visit visit) const {
    for (int first = 4 * threadIdx.x; first < count; first += kInFlight * kSweep) {
      float4 loaded[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const int token = first + i * kSweep;
        if (token < count) loaded[i] = raw(token);
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (first + i * kSweep < count) visit_four(loaded[i], first + i * kSweep, visit);
      }
    }
  }

  template <typename Visit>
  __device__ void visit_four(float4 loaded, int token, Visit visit) const {
    const float4 four = adjusted(loaded, token);
    visit(canonical(four.x), token);
    if (token + 1 < count) visit(canonical(four.y), token + 1);
    if (token + 2 < count) visit(canonical(four.z), token + 2);
    if (token + 3 < count) visit(canonical(four.w), token + 3);
  }

  __device__ float4 raw(int token) const {
    return *reinterpret_cast<const float4*>(values + token);
  }

  __device__ float4 adjusted(float4 loaded, int token) const {
    const float4 all = penalized(loaded, token);
    if (mask_start < 0) return all;
    const MaskWord bits = masks[mask_start + token / kMaskWordBits] >> token % kMaskWordBits;
    return {(bits & 1) != 0 ? all.x : -INFINITY, (bits & 2) != 0 ? all.y : -INFINITY,
            (bits & 4) != 0 ? all.z : -INFINITY, (bits & 8) != 0 ? all.w : -INFINITY};
  }

  __device__ float4 penalized(float4 raw, int token) const {
    if (counts == nullptr) return raw;
    const ushort4 seen = *reinterpret_cast<const ushort4*>(counts + token);
    if ((seen.x | seen.y | seen.z | seen.w) == 0) return raw;
    return {penalize(raw.x, seen.x, params), penalize(raw.y, seen.y, params),
            penalize(raw.z, seen.z, params), penalize(raw.w, seen.w, params)};
  }

  // This thread's best candidate. Only four logits at a time are compared, as floats.
  __device__ Wide best() const {
    constexpr int kInFlight = 6;
    const int whole = count / 4 * 4;
    float peak = -INFINITY;
    int peak_at = 4 * threadIdx.x;
    for (int first = 4 * threadIdx.x; first < whole; first += kInFlight * kSweep) {
      float4 loaded[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) loaded[i] = raw(min(first + i * kSweep, whole - 4));
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const int token = first + i * kSweep;
        if (token >= whole) break;
        const float4 four = adjusted(loaded[i], token);
        const float own = fmaxf(fmaxf(four.x, four.y), fmaxf(four.z, four.w));
        if (own > peak) peak = own, peak_at = token;
      }
    }
    Wide best = 0;
    const auto visit = [&](float logit, TokenId token) {
      best = max(best, candidate(logit, token));
    };
    if (peak_at < whole) visit_four(raw(peak_at), peak_at, visit);
    if (whole < count && whole % kSweep == 4 * threadIdx.x) visit_four(raw(whole), whole, visit);
    return best;
  }

  // This thread's best candidate under `limit`.
  __device__ Wide best_below(Wide limit) const {
    Wide best = 0;
    for_each<3>([&](float logit, TokenId token) {
      const Wide next = candidate(logit, token);
      if (next < limit) best = max(best, next);
    });
    return best;
  }
};

// The largest key such that the logits from it upwards weigh at least target(their total weight),
// found digit by digit. `weight` gives an integer, so the order of the atomics does not matter.
template <typename Weight, typename Target>
__device__ uint32_t find_cut(const Logits& logits, Weight weight, Target target) {
  constexpr int kDigitBits = 11;
  constexpr uint32_t kLastDigit = (1 << kDigitBits) - 1;
  static_assert(kLastDigit + 1 == 2 * kSampleThreads);
  __shared__ uint2 bins[kLastDigit + 1];  // Low and high words: only 32-bit atomics are native.
  __shared__ Wide found_missing;
  __shared__ uint32_t found_digit;

  uint32_t prefix = 0;
  Wide missing = 0;
  for (int shift = 2 * kDigitBits; shift >= 0; shift -= kDigitBits) {
    const uint32_t own = kLastDigit - 2 * threadIdx.x;  // And the digit below it.
    bins[own] = bins[own - 1] = {};
    __syncthreads();
    logits.for_each([&](float logit, TokenId) {
      const uint32_t key = key_of(logit) >> shift;
      if (key >> kDigitBits != prefix) return;
      const uint32_t added = weight(logit);
      uint2& bin = bins[key & kLastDigit];
      if (added != 0 && atomicAdd(&bin.x, added) > ~added) atomicAdd(&bin.y, 1);
    });
    __syncthreads();

    const Wide first = Wide{bins[own].y} << 32 | bins[own].x;
    const Wide both = first + (Wide{bins[own - 1].y} << 32 | bins[own - 1].x);
    Wide total;
    const Wide above = scan_block(both, total) - both;
    if (shift == 2 * kDigitBits) missing = min(max(target(total), Wide{1}), total);
    if (above < missing && missing <= above + both) {
      const bool in_first = missing <= above + first;
      found_digit = in_first ? own : own - 1;
      found_missing = missing - above - (in_first ? 0 : first);
    }
    __syncthreads();
    prefix = prefix << kDigitBits | found_digit;
    missing = found_missing;
  }
  return prefix;
}

__device__ TokenId choose(const Logits& logits, int position) {
  const SamplingParams& params = logits.params;
  const Wide largest = reduce_block(logits.best(), Max{});
  const float peak = value_of(largest);
  if (peak == -INFINITY && logits.mask_start >= 0)
    return first_allowed(logits.masks + logits.mask_start, logits.count);
  if (params.temperature == 0 || !isfinite(peak)) return token_of(largest);

  const float coldness = 1 / params.temperature;
  const float least_scaled = logf(params.min_p);
  uint32_t least_key = 0;
  const auto scaled = [&](float logit) { return (logit - peak) * coldness; };
  const auto kept = [&](float logit) {
    return scaled(logit) >= least_scaled && key_of(logit) >= least_key;
  };
  if (params.top_k > 0 && params.top_k < logits.count) {
    least_key = find_cut(
        logits, [](float) { return 1U; }, [&](Wide) { return static_cast<Wide>(params.top_k); });
  }
  if (params.top_p < 1) {
    least_key = find_cut(
        logits,
        [&](float logit) {
          return kept(logit) ? __float2uint_rn(__expf(scaled(logit)) * 0x1p31F) : 0;
        },
        [&](Wide total) { return __double2ull_ru(static_cast<double>(total) * params.top_p); });
  }

  const uint64_t key = noise_key(params.seed, position);
  Wide best = 0;
  logits.for_each([&](float logit, TokenId token) {
    if (!kept(logit)) return;
    const float noise = -logf(-log1pf(-uniform_noise(key, token)));
    best = max(best, candidate(scaled(logit) + noise, token));
  });
  return token_of(reduce_block(best, Max{}));
}

// Fills in the chosen token's logprob and rank, and the alternatives.
__device__ void report_logprobs(const Logits& logits, TokenId chosen, SampleResult& result) {
  Wide own = logits.best();
  Wide next = reduce_block(own, Max{});
  const float peak = value_of(next);
  float sum = 0;
  int ahead = 0;
  const Wide own_choice = candidate(canonical(logits.values[chosen]), chosen);
  logits.for_each([&](float logit, TokenId token) {
    sum += __expf(logit - peak);
    ahead += candidate(logit, token) > own_choice ? 1 : 0;
  });
  const float log_sum = logf(reduce_block(sum, Sum{}));
  ahead = reduce_block(ahead, Sum{});

  if (threadIdx.x == 0) {
    result.logprob = value_of(own_choice) - peak - log_sum;
    result.rank = ahead + 1;
  }
  for (int rank = 0; rank < min(logits.params.top_logprobs, logits.count); ++rank) {
    if (own == next) {
      result.top[rank] = {token_of(next), value_of(next) - peak - log_sum};
      own = logits.best_below(next);
    }
    next = reduce_block(own, Max{});
  }
}

}  // namespace

extern "C" __global__ __launch_bounds__(kSampleThreads,
                                        1) void sample(const __grid_constant__ SampleParams p) {
  const StepOutput& output = p.step->outputs[blockIdx.x];
  float* row = p.logits + int64_t{blockIdx.x} * p.logits_stride;
  SampleResult& result = p.step->results[blockIdx.x];
  wait_for_previous_kernel();

  TokenId token = output.given;
  if (token == kSampleToken) {
    // Biases go in place, and come out again for the logprobs.
    __shared__ float unbiased[kMaxLogitBiases];
    const auto own_bias = [&] { return p.step->biases[output.first_bias + threadIdx.x]; };
    if (threadIdx.x < output.biases) {
      unbiased[threadIdx.x] = row[own_bias().token];
      row[own_bias().token] += own_bias().bias;
    }
    __syncthreads();

    TokenCount* counts = output.params.has_penalties()
                             ? p.slots.counts + int64_t{output.slot} * p.slots.counts_stride
                             : nullptr;
    const int mask_start = output.mask * mask_words(p.vocabulary);
    token =
        choose({row, p.vocabulary, output.params, counts, p.masks, mask_start}, output.position);
    if (threadIdx.x < output.biases) row[own_bias().token] = unbiased[threadIdx.x];
    if (threadIdx.x == 0) {
      p.slots.tokens[output.slot] = token;
      if (counts != nullptr) counts[token] = count_generated(counts[token]);
    }
    __syncthreads();
  }
  if (threadIdx.x == 0) result.token = token;
  if (output.params.top_logprobs != kNoLogprobs) {
    report_logprobs({row, p.vocabulary, output.params, nullptr, nullptr, kNoMask}, token, result);
  }
}

extern "C" __global__ __launch_bounds__(kSampleThreads) void reset_slots(const ResetSlotsParams p) {
  wait_for_previous_kernel();
  const SlotReset reset = p.step->resets[blockIdx.x];
  const TokenId* prompt = p.step->history + reset.first_token;
  TokenCount* counts = p.slots.counts + int64_t{reset.slot} * p.slots.counts_stride;
  for (int i = threadIdx.x; i < p.slots.counts_stride; i += kSampleThreads) counts[i] = 0;
  __syncthreads();
  for (int i = threadIdx.x; i < reset.prompt_tokens; i += kSampleThreads) {
    counts[prompt[i]] = kInPrompt;
  }
  __syncthreads();
  for (int i = threadIdx.x; i < reset.generated_tokens; i += kSampleThreads) {
    TokenCount* count = counts + prompt[reset.prompt_tokens + i];
    TokenCount expected, seen = 0;
    do {
      expected = seen;
      seen = atomicCAS(count, expected, count_generated(expected));
    } while (seen != expected);
  }
}

}  // namespace warploom::cuda
