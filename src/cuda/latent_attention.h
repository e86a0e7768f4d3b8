// Owns the cache of latents, and launches the kernels of kernels/latent.h over it.
#pragma once

#include "cuda/attention_plan.h"
#include "cuda/kernels/latent.h"
#include "cuda/weights.h"

namespace warploom::cuda {

struct PackedExpansion : Expansion {
  PackedLinear keys;             // [heads * kPlainDim, kLatentRank]
  PackedLinear values;           // The same.
  PackedLinear transposed_keys;  // [heads * kLatentRank, kPlainDim]
};

// `weight` is as in Backend::pack_expansion.
PackedExpansion load_expansion(const std::function<PackedLinear(const LinearSource&)>& load,
                               const MatrixSource& weight);
PackedExpansion load_expansion(WeightLoader& loader, const MatrixSource& weight);
void reload_expansion(WeightLoader& loader, const MatrixSource& weight,
                      const PackedExpansion& packed);

// The absorbed form's attention, from queries over latents to weighted latents.
struct LatentDecode {
  Matrix cache;  // One layer's.
  HeadRows latent_queries;
  HeadRows rotary_queries;
  HeadRows out;  // May be `latent_queries`.
  int heads;
  float scale;
  std::byte* scratch;  // Zeros at first, if a step may have pooled items.

  static size_t scratch_bytes(int heads, int parts = kMaxParts);
  void launch(Stream& stream, const DeviceStep* step) const;
};

// The arguments of Backend::latent_attention.
struct LatentCall {
  const LatentAttention& layer;
  const Matrix& queries;
  const Matrix& latents;
  const Matrix& angles;
  const Matrix& out;
};

class PagedLatents {
 public:
  // Throws InputError for a shape that the kernels cannot run.
  static void check(const LatentShape& shape);

  // What it takes besides the cache.
  static size_t scratch_bytes(const BackendOptions& options, int multiprocessors);
  static int layer_launches(const BackendOptions& options);

  PagedLatents(Stream& stream, const BackendOptions& options, int pages, Region& region);

  static AttentionShape shape(int heads, const StepLimits& limits);
  CacheMemory memory() const;
  void launch(Stream& stream, const DeviceStep* step, GraphShape graph,
              const LatentCall& call) const;

 private:
  std::byte* cache_of(const LatentAttention& layer) const;
  std::string typed(std::string_view kernel) const;
  void absorb(Stream& stream, const DeviceStep* step, int rows, const LatentCall& call) const;
  void expand(Stream& stream, const DeviceStep* step, int rows, const LatentCall& call) const;

  BackendOptions options_;
  int pages_;
  std::byte* cache_;  // In the region.
  DeviceMemory scratch_;
  Matrix absorbed_;  // Each head's query over latents, and then its weighted latents.
  Matrix context_;
  Matrix keys_;  // Of the context, for one pass of heads.
  Matrix values_;
  std::byte* decode_scratch_;
};

}  // namespace warploom::cuda
