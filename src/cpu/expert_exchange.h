#pragma once

#include <vector>

#include "backend/backend.h"
#include "cpu/matrices.h"
#include "cpu/router.h"

namespace warploom::cpu {

// Takes a router's rows to the ranks that hold their experts, and brings the results back. Here,
// routed rows go by expert, and within an expert by the rank that sent them.
class ExpertExchange {
 public:
  ExpertExchange(const BackendOptions& options, const Kernels& kernels, Matrices& matrices,
                 Router& router);

  // As Router's.
  void dispatch(const Matrix& in, const Matrix& routed);
  void combine(const Matrix& routed, const Matrix& residual);
  const ExpertRows& expert_rows() const { return expert_rows_; }

 private:
  Share experts_of(int member) const;
  Share sent_rows(int member) const;
  const Matrix& shaped_like(Matrix& staging, const Matrix& like);

  const BackendOptions& options_;
  const Group& group_;
  const Kernels& kernels_;
  Matrices& matrices_;
  Router& router_;
  // In the router's order.
  Matrix sent_;
  Matrix returned_;
  std::vector<std::vector<Share>> places_;  // [member][own expert]: among the routed rows.
  ExpertRows expert_rows_;
};

}  // namespace warploom::cpu
