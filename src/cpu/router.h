#pragma once

#include <span>
#include <vector>

#include "base/thread_pool.h"
#include "cpu/kernels.h"
#include "cpu/products.h"

namespace warploom::cpu {

// Holds the last routing. Its routed rows go by expert, and within an expert by token.
class Router {
 public:
  Router(ExpertsShape shape, const Kernels& kernels, ThreadPool& pool);

  // As Backend's, but that only the `own` rows are dispatched and combined.
  void route(int rows, Share own, const Routing& routing, const Matrix& logits);
  void dispatch(const Matrix& in, const Matrix& routed);
  void combine(const Matrix& routed, const Matrix& residual);

  std::span<const int> first_rows() const { return first_rows_; }  // [experts + 1]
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
  Share own_;
  std::vector<Choice> choices_;  // [rows, top_k]
  std::vector<int> sources_;     // For each routed row, the row that it copies.
  std::vector<int> first_rows_;
  ExpertRows expert_rows_;
  ExpertLoad load_;
};

}  // namespace warploom::cpu
