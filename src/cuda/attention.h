// Owns the KV cache, and launches the kernels of kernels/attention.h over it.
#pragma once

#include "backend/backend.h"
#include "cuda/attention_plan.h"
#include "cuda/region.h"
#include "cuda/stream.h"

namespace warploom::cuda {

// The arguments of Backend::attention.
struct AttentionCall {
  const Attention& layer;
  const Matrix& qkv;
  const Matrix* angles;
  const Matrix& out;
};

// One layer's cache, and the scratch of kernels/attention.h. It owns neither.
struct PagedLayer {
  AttentionShape shape;
  int head_dim;
  DType cache_dtype;
  std::byte* cache;
  std::byte* parts;
  std::byte* arrivals;  // Zero between launches.

  static AttentionShape shape_of(int query_heads, const CacheSpec& cache, DType cache_dtype);
  static size_t parts_bytes(int parts, int query_heads, int head_dim);
  static size_t arrivals_bytes(int parts, int query_heads);

  void launch(Stream& stream, const DeviceStep* step, GraphShape graph,
              const AttentionCall& call) const;
};

class PagedAttention {
 public:
  // Throws InputError for a shape that the kernels cannot run.
  static void check(const BackendOptions& options);

  // What it takes besides the cache.
  static size_t scratch_bytes(const BackendOptions& options);

  PagedAttention(Stream& stream, const BackendOptions& options, int pages, Region& region);

  const AttentionShape& shape() const { return shape_; }
  CacheMemory memory() const;
  void launch(Stream& stream, const DeviceStep* step, GraphShape graph,
              const AttentionCall& call) const;

 private:
  BackendOptions options_;
  AttentionShape shape_;
  size_t layer_bytes_;
  std::byte* cache_;  // In the region.
  DeviceMemory parts_;
  DeviceMemory arrivals_;
};

}  // namespace warploom::cuda
