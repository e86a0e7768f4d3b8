#pragma once

#include <optional>
#include <vector>

#include "cuda/peer_group.h"
#include "cuda/transfers.h"

namespace warploom::cuda {

// A residual whose rows are split among the tensor ranks. The product that adds to it scatters its
// results, each rank sums and normalizes its own rows, and the next product gathers those.
class SplitRows {
 public:
  // `partial` is like the residual, or has no rows if nothing is added to that.
  static size_t bytes(const Matrix& partial, int members);
  SplitRows(const PeerGroup& group, const Matrix& partial);

  // Whether this is a residual of which the rank has only its own rows right.
  bool holds(const Matrix& matrix) const { return split_ && split_->residual.data == matrix.data; }
  void hold(RowCount rows, const Matrix& residual) { split_ = {rows, residual}; }

  Transfer scatter(RowCount rows, const Matrix& partial) const;
  // Of the residual that it holds: adds all ranks' `partial`, if there is one, which has been
  // scattered. Then normalizes, if `norm` has a weight.
  void sum(Stream& stream, const Matrix* partial, const Norm& norm, const Matrix& normed);
  // For a matrix that `sum` wrote and nothing has gathered yet.
  std::optional<Transfer> gather(Stream& stream, const Matrix& normed);
  void make_whole(Stream& stream);

 private:
  struct Split {
    RowCount rows;
    Matrix residual;
  };

  const PeerGroup& group_;
  DeviceMemory memory_;
  std::vector<Slots> slots_;  // Each member's.
  std::optional<Split> split_;
  std::vector<const void*> ungathered_;  // By `content_of`.
};

}  // namespace warploom::cuda
