// Owns the KV cache, and launches the kernels of kernels/attention.h over it.
#pragma once

#include "backend/backend.h"
#include "cuda/attention_plan.h"
#include "cuda/stream.h"

namespace warploom::cuda {

// The arguments of Backend::attention.
struct AttentionCall {
  const Attention& layer;
  const Matrix& qkv;
  const Matrix* angles;
  const Matrix& out;
};

class PagedAttention {
 public:
  // Throws InputError for a shape that the kernels cannot run.
  static void check(const BackendOptions& options);

  // What it takes besides the cache.
  static size_t scratch_bytes(const BackendOptions& options);

  PagedAttention(Stream& stream, const BackendOptions& options, int pages);

  AttentionShape shape() const;
  void launch(Stream& stream, const DeviceStep* step, GraphShape graph,
              const AttentionCall& call) const;

 private:
  int group() const { return options_.query_heads / options_.cache.kv_heads; }
  size_t page_bytes() const {  // In one layer.
    return options_.cache.page_bytes(options_.cache_dtype()) / options_.cache.layers;
  }

  BackendOptions options_;
  size_t layer_bytes_;
  DeviceMemory cache_;
  DeviceMemory parts_;
  DeviceMemory arrivals_;
};

}  // namespace warploom::cuda
