#include "cuda/replica_rows.h"

namespace warploom::cuda {
namespace {

size_t stack_bytes(const BackendOptions& options, size_t row_bytes) {
  return row_bytes * options.limits.rows * options.peers.replicas();
}

Group counterparts_of(const Peers& peers) {
  return peers.experts.part(peers.tensor.index(), peers.replicas(), peers.tensor.size());
}

}  // namespace

size_t ReplicaRows::bytes(const BackendOptions& options, size_t row_bytes) {
  return NcclGroup::kReserveBytes + 2 * stack_bytes(options, row_bytes);
}

ReplicaRows::ReplicaRows(Stream& stream, const BackendOptions& options, size_t row_bytes)
    : replicas_(options.peers.replicas()),
      stack_(allocate_device(stack_bytes(options, row_bytes))),
      counts_(allocate_device(sizeof(int32_t) * replicas_)),
      group_(stream, counterparts_of(options.peers), stack_bytes(options, row_bytes)) {}

Matrix ReplicaRows::gather(Stream& stream, RowCount rows, const Matrix& own) const {
  group_.stack(stream, {{rows.on_device, sizeof(int32_t), counts_.get()},
                        {own.data, size_of(own.dtype) * own.stride * rows.most, stack_.get()}});
  return stacked(rows, own);
}

Matrix ReplicaRows::stacked(RowCount rows, const Matrix& like) const {
  return {stack_.get(), like.dtype, replicas_ * rows.most, like.cols, like.stride};
}

void ReplicaRows::give_back(Stream& stream, RowCount rows, const Matrix& to, bool adds) const {
  group_.sum_shares(stream, stacked(rows, to), replicas_ * rows.most, to.data, adds);
}

}  // namespace warploom::cuda
