// Linear layers as tasks. A thread's tasks are one stream of weights. It has several, so that the
// others can make up for a slow thread.
#pragma once

#include <map>
#include <utility>
#include <vector>

#include "base/thread_pool.h"
#include "cpu/kernels.h"
#include "cpu/matrices.h"
#include "cpu/weights.h"

namespace warploom::cpu {

// Which rows of a matrix go to which expert, in blocks that one call of a kernel takes.
class ExpertRows {
 public:
  struct Block {
    int expert;
    Range rows;
    int cost_before;  // Of one panel of each earlier block.
  };

  void clear();
  void append(int expert, Range rows);

  const std::vector<Block>& blocks() const { return blocks_; }
  int rows() const { return blocks_.empty() ? 0 : blocks_.back().rows.end; }
  int expert_of(int row) const;
  int cost() const { return cost_; }  // Of one panel of every block.

 private:
  std::vector<Block> blocks_;
  int cost_ = 0;
};

class Products {
 public:
  Products(const Kernels& kernels, ThreadPool& pool, Matrices& matrices)
      : kernels_(kernels), pool_(pool), matrices_(matrices) {}

  Matrix input_for(const Linear& reader, const Matrix& matrix, Writer writer);  // As Backend's.

  void multiply(const PackedLinear& weight, int rows, const Matrix& in, const Matrix& out);
  // All experts are one job, in tasks of equal cost, however the rows are spread.
  void multiply(const PackedExperts& weights, const ExpertRows& rows, const Matrix& in,
                const Matrix& out);

 private:
  LinearKernel kernel_for(Quantization quantization) const;
  int tasks_per_thread(const PackedLinear& weight, int cost) const;
  // Where a weight that reorders gets the codes of `in`, by place.
  const Matrix& reordered(const Linear& weight, const Matrix& in);

  const Kernels& kernels_;
  ThreadPool& pool_;
  Matrices& matrices_;
  std::map<std::pair<int, int>, Matrix> reordered_;  // By rows and places.
};

}  // namespace warploom::cpu
