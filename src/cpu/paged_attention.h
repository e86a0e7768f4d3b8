#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <vector>

#include "base/os.h"
#include "base/thread_pool.h"
#include "cpu/kernels.h"
#include "cpu/matrices.h"

namespace warploom::cpu {

// Where a row of the step belongs.
struct Place {
  const StepSequence* sequence;
  int position;
};

// Owns the cache, and cuts both kinds of attention into tasks.
class PagedAttention {
 public:
  PagedAttention(const BackendOptions& options, const Kernels& kernels, ThreadPool& pool,
                 Matrices& matrices);

  void allocate_cache(int pages);
  size_t cache_bytes() const { return cache_.size(); }
  void discard_cache() { cache_.discard(); }
  CacheMemory memory(const std::string& format_name) const;

  // Both must stay valid through the step's operations.
  void begin_step(const Step& step, std::span<const Place> places);

  // As Backend's, but that they leave the codes of `out` to the caller.
  void attend(const Attention& layer, const Matrix& qkv, const Matrix* angles, const Matrix& out);
  void attend(const LatentAttention& layer, const Matrix& queries, const Matrix& latents,
              const Matrix& angles, const Matrix& out);

 private:
  void plan(Range rows, int kv_heads);
  LayerPages pages_of(int layer) const;

  // Calls kernel(call, block, following, scratch) for each block of the plan.
  template <typename Kernel, typename Call>
  void run_plan(Kernel kernel, const Call& call);

  const BackendOptions& options_;
  const Kernels& kernels_;
  ThreadPool& pool_;

  // On small pages, so that only what steps touch becomes resident.
  HostMemory cache_;
  CacheMemory layers_;
  int scratch_floats_;  // For each thread; whole cache lines.
  HostMemory scratch_;

  // Between the stages of latent attention, with rows as a LatentCall's.
  Matrix plain_queries_;
  Matrix absorbed_queries_;
  Matrix mixed_latents_;

  const Step* step_ = nullptr;
  std::span<const Place> places_;
  std::vector<QueryBlock> plan_;
  int planned_heads_ = 0;  // The KV heads of that plan, if it is of this step.
};

}  // namespace warploom::cpu
