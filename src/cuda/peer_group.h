// Launches the kernels of kernels/peers.h, and owns their inboxes and the couriers' ledger.
#pragma once

#include "cuda/device_group.h"
#include "cuda/kernels/couriers.h"

namespace warploom::cuda {

// Ranks of one process whose GPUs reach each other's memory.
class PeerGroup final : public DeviceGroup {
 public:
  // Throws InputError if they cannot.
  PeerGroup(Stream& stream, Group group, int blocks, const BackendOptions& options);

  static size_t bytes(int members, int blocks) {
    return sizeof(Ledger) + size_t{1} * blocks * inbox_bytes(members);
  }

  const Group& group() const { return group_; }
  const PeerLinks& links() const { return links_; }
  int blocks() const { return blocks_; }  // That may meet.
  Link link() const { return {links_.size, links_.index, ledger_}; }

  void sum(Stream& stream, RowCount rows, const Matrix& partial, const Matrix& residual,
           const Norm& norm, const Matrix& normed) const override;
  void share(Stream& stream, RowCount rows, const Matrix& matrix, Parts parts) const override;
  void meet(Stream& stream) const;

 private:
  Group group_;
  int blocks_;
  DeviceMemory memory_;
  Ledger* ledger_;  // After the inboxes.
  PeerLinks links_{};
};

}  // namespace warploom::cuda
