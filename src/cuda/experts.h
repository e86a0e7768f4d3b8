// Launches the kernels of kernels/experts.h, and owns what they share.
#pragma once

#include <array>
#include <optional>

#include "cuda/gemm.h"
#include "cuda/kernels/experts.h"
#include "cuda/outbox.h"
#include "cuda/peer_group.h"
#include "cuda/replica_rows.h"

namespace warploom::cuda {

// How many routed rows so many tokens may take, with the gaps between experts.
int routed_rows(ExpertsShape shape, int tokens);

// How the routed rows are cut, if they spread about evenly. The result has no device memory yet.
Spans plan_spans(int experts, int choices, bool unfolds);

void launch_dispatch(Stream& stream, int most_rows, const Matrix& in, DispatchParams params);
void launch_combine(Stream& stream, int most_rows, const Matrix& to, CombineParams params);

// The operations are those of Backend, and the later ones cover the rows of the last `route`.
//
//   A rank holds                     It routes               Its combine gives
//   whole experts, in one process    its share of the rows   those rows' whole sums
//   whole experts, across processes  all replicas' rows      its part of every row's sum
//   a part of each, without overlap  all rows                its part of every row's sum
//   a part of each, with overlap     its share of the rows   those parts, to the rows' owners
class Experts {
 public:
  // In bytes, on the device: of the constructor, and of `join` for tokens of this width.
  static std::array<size_t, 3> allocations(const BackendOptions& options);
  static size_t bytes_to_join(const BackendOptions& options, int width);

  Experts(Stream& stream, const BackendOptions& options);  // Which must outlive it.

  // Before `join`, for each weight that `multiply` will be given. The first reads the tokens.
  void expect(const PackedLinear& weight);
  // Before any launch. Each is null unless it is a group of one process.
  void join(Stream& stream, const PeerGroup* holders, const PeerGroup* tensor);

  bool routes_own_rows(RowCount rows) const { return peers_for(rows) != nullptr; }
  bool awaits_combine() const { return awaits_combine_; }
  bool scatters() const { return posts() && holders_ == nullptr; }

  RowCount rows() const { return rows_; }
  void route(Stream& stream, RowCount rows, const Routing& routing, const Matrix& logits);
  void dispatch(Stream& stream, const Matrix& in, const Matrix& routed);
  void multiply(Stream& stream, const PackedLinear& weight, const Matrix& in, const Matrix& out);
  void combine(Stream& stream, const Matrix& routed, const Matrix& to, bool adds);
  // In its place if it `scatters`, with the scatter of the matrix that it would write.
  void scatter(Stream& stream, const Matrix& routed, const Transfer& scatter, bool adds);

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
  struct Multiplication {
    const PackedLinear* weight;
    Matrix in;
    Matrix out;
  };

  Counters* counters() const { return reinterpret_cast<Counters*>(counters_.get()); }

  // With whom a rank that routes only its own rows trades them.
  const PeerGroup* peers_for(RowCount rows) const;
  bool posts() const { return rows_.overlaps && routes_own_rows(rows_); }

  int own_rows() const;
  Spans plan_own_spans() const;
  void launch(Stream& stream, const Multiplication& product, const Transfer* transfer);

  const BackendOptions& options_;
  Share held_;
  int width_ = 0;
  bool unfolds_ = false;
  const PeerGroup* holders_ = nullptr;
  const PeerGroup* tensor_ = nullptr;  // Only where ranks hold parts.
  std::optional<Outbox> outbox_;
  std::optional<ReplicaRows> replicas_;
  DeviceMemory counters_;
  DeviceMemory choices_;
  DeviceMemory span_list_;

  // Of the layer that is being recorded.
  RowCount rows_;
  RoutingState state_{};
  Spans spans_;
  bool awaits_combine_ = false;
  std::optional<Transfer> gather_;  // For the first product.
  // A product waits for the next call, as only that tells whether it is the one that scatters.
  std::optional<Multiplication> waiting_;

  PinnedMemory loads_;  // One for each step in flight.
  size_t ended_ = 0;
  size_t read_ = 0;
  ExpertLoad load_;
};

}  // namespace warploom::cuda
