#pragma once

#include "attention.h"

namespace warploom::cuda {

// The absorbed form's attention alone, for the last `tokens` of 128 sequences. Their lengths are
// spread evenly from 4,096 to 12,288.
AttentionTime time_latent_decode(int heads, int tokens);

}  // namespace warploom::cuda
