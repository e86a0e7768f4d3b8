// Launches the kernels of kernels/peers.h, and owns their inboxes.
#pragma once

#include <vector>

#include "backend/backend.h"
#include "cuda/kernels/peers.h"
#include "cuda/stream.h"

namespace warploom::cuda {

// Rows of a matrix, of which the device knows how many are in use.
struct RowCount {
  const int32_t* on_device = nullptr;
  int most = 0;
};

// Ranks of one process whose GPUs reach each other's memory. All make the same calls.
class PeerGroup {
 public:
  // Throws InputError if they cannot.
  PeerGroup(Stream& stream, Group group, int blocks, const BackendOptions& options);

  static size_t bytes(int members, int blocks) { return size_t{1} * blocks * inbox_bytes(members); }

  const Group& group() const { return group_; }
  const PeerLinks& links() const { return links_; }

  // Every member's matrix, whose memory kernels here may then use.
  std::vector<Matrix> gather_on_host(const Matrix& own) const;

  // Adds all members' `partial` to `residual`, and normalizes that if `norm` has a weight.
  void sum(Stream& stream, RowCount rows, const Matrix& partial, const Matrix& residual,
           const Norm& norm, const Matrix& normed) const;
  // Each member has its `columns_of` the matrix, or its `share_of` the rows, or the first has all.
  enum class Parts : uint8_t { kColumns, kRows, kFirstHasAll };
  void share(Stream& stream, RowCount rows, const Matrix& matrix, Parts parts) const;
  void meet(Stream& stream) const;

 private:
  Group group_;
  int blocks_;
  DeviceMemory inboxes_;
  PeerLinks links_{};
};

}  // namespace warploom::cuda
