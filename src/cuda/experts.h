// Launches the kernels of kernels/experts.h, and owns what they share.
#pragma once

#include "cuda/gemm.h"
#include "cuda/kernels/experts.h"
#include "cuda/peer_group.h"

namespace warploom::cuda {

// How many routed rows so many tokens may take, with the gaps between experts.
int routed_rows(ExpertsShape shape, int tokens);

// How the routed rows are cut, if they spread about evenly. The result has no device memory yet.
Spans plan_spans(int experts, int choices, bool unfolds);

// The operations are those of Backend, and the later ones cover the rows of the last `route`.
class Experts {
 public:
  Experts(Stream& stream, const BackendOptions& options);

  // Before any launch, for each weight that `product` will be given.
  void expect(const PackedLinear& weight);
  // Likewise, where other ranks hold other experts. `combine` then covers this rank's rows only.
  void join(const PeerGroup& holders) { holders_ = &holders; }

  RowCount rows() const { return {state_.rows, max_rows_}; }
  void route(Stream& stream, RowCount rows, const Routing& routing, const Matrix& logits);
  void dispatch(Stream& stream, const Matrix& in, const Matrix& routed);
  void multiply(Stream& stream, const PackedLinear& weight, const Matrix& in, const Matrix& out);
  void combine(Stream& stream, const Matrix& routed, const Matrix& residual, bool adds) const;

  // Once for each step: after its kernels, and after the host has waited for it.
  void end_step(Stream& stream);
  void read_step();
  ExpertLoad load() const { return load_; }

 private:
  struct Counters {
    ExpertLoad load;
    SpanCounts spans;
    int32_t rows[kMaxExperts];
    int32_t first_rows[kMaxExperts];
  };

  Counters* counters() const { return reinterpret_cast<Counters*>(counters_.get()); }

  int own_rows() const { return ceil_div(max_rows_, state_.parts); }
  Spans plan_own_spans() const;
  std::vector<Matrix> of_holders(const Matrix& own) const;

  int replicas_;
  const PeerGroup* holders_ = nullptr;
  DeviceMemory counters_;
  DeviceMemory choices_;
  DeviceMemory span_list_;
  RoutingState state_;
  bool unfolds_ = false;
  int max_rows_ = 0;
  Spans spans_;

  PinnedMemory loads_;  // One for each step in flight.
  size_t ended_ = 0;
  size_t read_ = 0;
  ExpertLoad load_;
};

}  // namespace warploom::cuda
