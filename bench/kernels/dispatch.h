#pragma once

namespace warploom::cuda {

// Of routing, dispatch in FP8 and combine, for so many ranks on one GPU. Each has 128 tokens of
// DeepSeek-V3's width, which choose 8 of 256 experts. No product comes in between.
double seconds_to_dispatch_and_combine(int ranks);

}  // namespace warploom::cuda
