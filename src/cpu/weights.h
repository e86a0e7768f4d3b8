#pragma once

#include <cstddef>
#include <deque>
#include <span>
#include <vector>

#include "base/os.h"
#include "base/thread_pool.h"
#include "cpu/kernels.h"

namespace warploom::cpu {

struct PackedExperts : Linear {
  std::vector<const PackedLinear*> experts;
};

// One of each for each head.
struct PackedExpansion : Expansion {
  std::vector<const PackedLinear*> keys;    // [rank, plain]: transposed, as queries absorb them.
  std::vector<const PackedLinear*> values;  // [value, rank]
};

// A model's weights in the kernels' layout, one after another on huge pages.
class Weights {
 public:
  Weights(DType dtype, const Kernels& kernels);

  const PackedLinear& pack(const LinearSource& source, ThreadPool& pool);
  const PackedExperts& pack_experts(std::span<const LinearSource> sources, ThreadPool& pool);
  const PackedExpansion& pack_expansion(const MatrixSource& weight, const LatentShape& shape,
                                        ThreadPool& pool);
  const float* pack_floats(std::span<const float> values);

  // Adds a row of a weight that is not gated to `out`. So a tied embedding is stored once.
  void add_row(const PackedLinear& weight, int row, float* out) const;

  size_t bytes() const { return bytes_; }

 private:
  std::byte* take(size_t bytes);
  PackedLinear layout_of(const LinearSource& source) const;

  DType dtype_;
  const Kernels& kernels_;
  std::deque<PackedLinear> linears_;
  std::deque<PackedExperts> experts_;
  std::deque<PackedExpansion> expansions_;
  std::vector<HostMemory> arenas_;
  std::span<std::byte> unused_;  // Of the last arena.
  size_t bytes_ = 0;
};

}  // namespace warploom::cpu
