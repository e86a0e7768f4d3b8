#pragma once

#include <vector>

#include "base/thread_pool.h"
#include "cpu/kernels.h"
#include "cpu/products.h"

namespace warploom::cpu {

// Holds the last routing. Its routed rows go by expert, and within an expert by token.
class Router {
 public:
  Router(ExpertsShape shape, const Kernels& kernels, ThreadPool& pool);

  // As Backend's.
  void route(int rows, const Routing& routing, const Matrix& logits);
  void dispatch(const Matrix& in, const Matrix& routed);
  void combine(const Matrix& routed, const Matrix& residual);

  int routed_rows() const { return static_cast<int>(sources_.size()); }
  const ExpertRows& expert_rows() const { return expert_rows_; }
  ExpertLoad load() const { return load_; }

 private:
  struct Choice {
    int expert;
    float weight;
    int routed_row;
  };

  void choose(const Routing& routing, const float* logits, Choice* choices) const;

  ExpertsShape shape_;
  const Kernels& kernels_;
  ThreadPool& pool_;
  int rows_ = 0;
  std::vector<Choice> choices_;  // [rows, top_k]
  std::vector<int> sources_;     // For each routed row, the row that it copies.
  ExpertRows expert_rows_;
  ExpertLoad load_;
};

}  // namespace warploom::cpu
