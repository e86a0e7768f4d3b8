#pragma once

#include <vector>

namespace warploom::cuda {

struct AttentionCase {
  std::vector<int> lengths;
  bool decode;  // Only each sequence's last token attends, or else all do.
  bool float8_cache = false;
};

// For one layer of Llama-3.1-8B, with RoPE and the store to the cache.
struct AttentionTime {
  double seconds;
  double gigabytes_s;  // Of keys and values.
  double teraflop_s;   // Of the causal half.
};

AttentionTime time_attention(const AttentionCase& test);

}  // namespace warploom::cuda
