#pragma once

#include <string>

#include "base/os.h"
#include "base/thread_pool.h"
#include "cpu/kernels.h"

namespace warploom::cpu {

// Owns the recurrent states, and gives each key head of each sequence a task.
class DeltaRules {
 public:
  DeltaRules(const CacheSpec& cache, const Kernels& kernels, ThreadPool& pool)
      : cache_(cache), kernels_(kernels), pool_(pool) {}

  void allocate(int states);
  size_t bytes() const { return states_.size(); }
  void discard() { states_.discard(); }
  CacheMemory memory(const std::string& format_name) const;

  // As Backend's, but that it leaves the codes of `out` to the caller.
  void run(const Step& step, const DeltaRule& layer, const Matrix& inputs, const Matrix& gates,
           const Matrix& out);

 private:
  float* head_of(StateId state, int layer, int key_head) const;
  size_t scratch_floats() const;

  const CacheSpec& cache_;
  const Kernels& kernels_;
  ThreadPool& pool_;
  HostMemory states_;   // [state][layer][key head], on small pages like the cache.
  HostMemory scratch_;  // For each thread: a head's state that is not kept, and the kernel's.
};

}  // namespace warploom::cpu
