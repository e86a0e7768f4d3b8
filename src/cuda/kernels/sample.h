// Sampling as backend/sampling.h defines it.
//
// Work:   a block for each output passes over its logits: once for a greedy token, once more to
//         draw one, and three times for each of top-k and top-p, which find their threshold by
//         radix selection and sort nothing. A masked logit is read as minus infinity.
// Order:  sums of probabilities use a fixed tree, or integers where atomics add them.
// Needs:  strides that are multiples of 4.
#pragma once

#include <cstdint>

#include "cuda/kernels/device_step.h"

namespace warploom::cuda {

inline constexpr int kSampleThreads = 1024;

struct SlotState {
  TokenId* tokens;     // [slots]
  TokenCount* counts;  // [slots, counts_stride]
  int32_t counts_stride;
};

struct SampleParams {  // A block for each output.
  const DeviceStep* step;
  float* logits;
  int32_t logits_stride;
  int32_t vocabulary;
  SlotState slots;
  const MaskWord* masks;  // [masks, mask_words(vocabulary)]
};

struct ResetSlotsParams {  // A block for each SlotReset.
  const DeviceStep* step;
  SlotState slots;
};

}  // namespace warploom::cuda
