#pragma once

#include "cuda/nccl_group.h"

namespace warploom::cuda {

// For replicas in several processes that share experts. NCCL moves sizes that a graph has fixed,
// so a rank gets all rows of its counterparts in the other replicas, runs its own experts on those
// that choose them, and returns the sums. All replicas' graphs must have the same rows.
//
// Each matrix that it gives has one replica's rows after another's, and replaces the one before.
class ReplicaRows {
 public:
  // `row_bytes` is of the widest matrix.
  static size_t bytes(const BackendOptions& options, size_t row_bytes);
  ReplicaRows(Stream& stream, const BackendOptions& options, size_t row_bytes);

  // Also fills `counts`.
  Matrix gather(Stream& stream, RowCount rows, const Matrix& own) const;
  const int32_t* counts() const { return reinterpret_cast<const int32_t*>(counts_.get()); }

  // For this rank's sums, which `give_back` adds up over the replicas, in their order.
  Matrix stacked(RowCount rows, const Matrix& like) const;
  void give_back(Stream& stream, RowCount rows, const Matrix& to, bool adds) const;

 private:
  int replicas_;
  DeviceMemory stack_;
  DeviceMemory counts_;
  NcclGroup group_;
};

}  // namespace warploom::cuda
