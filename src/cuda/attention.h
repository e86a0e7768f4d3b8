// Owns the KV cache, and launches the kernels of kernels/attention.h and general.h over it.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "backend/backend.h"
#include "cuda/attention_plan.h"
#include "cuda/kernel_sets.h"
#include "cuda/region.h"
#include "cuda/stream.h"

namespace warploom::cuda {

// Of a kernel over such heads, whether it is portable or not. Hopper's has a block on each
// multiprocessor.
LaunchShape attention_launch(int key_cols, int value_cols, const LaunchShape& on_hopper);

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
  std::byte* arrivals;          // Zero between launches.
  std::byte* merged = nullptr;  // Of `merged_bytes`.

  // Throws InputError for a call that the kernels cannot run.
  static void check(int head_dim, const AttentionCall& call);
  static AttentionShape shape_of(int query_heads, KvShape layer, DType cache_dtype);
  static size_t parts_bytes(int parts, int query_heads, int head_dim);
  static size_t merged_bytes(int head_dim, const GpuShape& gpu);
  static size_t arrivals_bytes(int parts, int query_heads);

  void launch(Stream& stream, const DeviceStep* step, GraphShape graph,
              const AttentionCall& call) const;

 private:
  AttentionParams params_of(const DeviceStep* step, const AttentionCall& call) const;
  std::string form_of(const AttentionCall& call) const;
  void launch_plain(Stream& stream, const DeviceStep* step, GraphShape graph,
                    const AttentionCall& call) const;
  void launch_general(Stream& stream, const DeviceStep* step, GraphShape graph,
                      const AttentionCall& call) const;
};

class PagedAttention {
 public:
  // Throws InputError for a shape that the kernels cannot run.
  static void check(const BackendOptions& options);

  // What it takes besides the cache.
  static size_t scratch_bytes(const BackendOptions& options, const GpuShape& gpu);

  PagedAttention(Stream& stream, const BackendOptions& options, int pages, Region& region);

  std::span<const AttentionShape> shapes() const { return shapes_; }
  CacheMemory memory() const;
  // `steps` has one for each of the shapes.
  void launch(Stream& stream, const DeviceStep* steps, GraphShape graph,
              const AttentionCall& call) const;

 private:
  struct Layer {
    PagedLayer paged;  // Its cache is in the region.
    ptrdiff_t shape;   // Among shapes_.
  };

  std::vector<AttentionShape> shapes_;
  std::vector<Layer> layers_;
  DeviceMemory parts_;
  DeviceMemory arrivals_;
  DeviceMemory merged_;
};

}  // namespace warploom::cuda
