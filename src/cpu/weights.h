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

// Zeroed memory, handed out piece after piece and freed as a whole.
class Arena {
 public:
  explicit Arena(HostMemory::Pages pages) : pages_(pages) {}

  std::byte* take(size_t bytes);
  void discard();  // As in HostMemory.
  size_t bytes() const { return bytes_; }

 private:
  HostMemory::Pages pages_;
  std::vector<HostMemory> blocks_;
  std::span<std::byte> unused_;  // Of the last block.
  size_t bytes_ = 0;
};

// Weights in the kernels' layout.
class Weights {
 public:
  Weights(DType dtype, const Kernels& kernels, HostMemory::Pages pages = HostMemory::Pages::kHuge);

  // From now on matrices get their places, but no values.
  void skip_matrices() { skips_ = true; }

  const PackedLinear& pack(const LinearSource& source, ThreadPool& pool);
  const PackedExperts& pack_experts(std::span<const LinearSource> sources, ThreadPool& pool);
  const PackedExpansion& pack_expansion(const MatrixSource& weight, const LatentShape& shape,
                                        ThreadPool& pool);
  const float* pack_floats(std::span<const float> values);

  // As in Backend.
  void repack(const Linear& linear, std::span<const LinearSource> sources, ThreadPool& pool) const;
  void repack(const PackedExpansion& packed, const MatrixSource& weight, const LatentShape& shape,
              ThreadPool& pool) const;
  void discard() { matrices_.discard(); }

  // Adds a row of a weight that is not gated to `out`. So a tied embedding is stored once.
  void add_row(const PackedLinear& weight, int row, float* out) const;

  size_t bytes() const { return matrices_.bytes() + floats_.bytes(); }

 private:
  PackedLinear layout_of(const LinearSource& source) const;
  const PackedLinear& reserve(const LinearSource& source);
  void fill(const PackedLinear& packed, const LinearSource& source, ThreadPool& pool) const;

  DType dtype_;
  const Kernels& kernels_;
  bool skips_ = false;
  std::deque<PackedLinear> linears_;
  std::deque<PackedExperts> experts_;
  std::deque<PackedExpansion> expansions_;
  Arena matrices_;
  Arena floats_{HostMemory::Pages::kSmall};
};

}  // namespace warploom::cpu
