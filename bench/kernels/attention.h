#pragma once

#include <vector>

#include "backend/cache_spec.h"

namespace warploom::cuda {

struct AttentionCase {
  std::vector<int> lengths;
  bool decode;  // Only each sequence's last token attends, or else all do.
  bool float8_cache = false;
  int query_heads = 32;  // These are Llama-3.1-8B's.
  KvShape cache{.kv_heads = 8, .head_dim = 128};
};

// Its last `rows` are in the step, as generated ones, and its pages follow each other.
void add_sequence(Step& step, int length, int rows, int first_page);

struct AttentionTime {
  double seconds;
  double gigabytes_s;  // Of keys and values.
  double teraflop_s;   // Of the causal half.
};

// For one layer, with RoPE and the store to the cache.
AttentionTime time_attention(const AttentionCase& test);

// For heads of 96, 256 and 512.
void print_head_sizes();

}  // namespace warploom::cuda
