#pragma once

#include <vector>

#include "backend/step.h"

namespace warploom::cuda {

struct AttentionCase {
  std::vector<int> lengths;
  bool decode;  // Only each sequence's last token attends, or else all do.
  bool float8_cache = false;
};

// Its last `rows` are in the step, as generated ones, and its pages follow each other.
void add_sequence(Step& step, int length, int rows, int first_page);

struct AttentionTime {
  double seconds;
  double gigabytes_s;  // Of keys and values.
  double teraflop_s;   // Of the causal half.
};

// For one layer of Llama-3.1-8B, with RoPE and the store to the cache.
AttentionTime time_attention(const AttentionCase& test);

}  // namespace warploom::cuda
