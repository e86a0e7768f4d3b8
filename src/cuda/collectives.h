#pragma once

#include <memory>
#include <optional>

#include "cuda/peer_group.h"

namespace warploom::cuda {

// A rank's groups: through peer memory within a process, and else through NCCL. A sum over tensor
// ranks is put off until the residual is read, so that one kernel sums a layer's shared and routed
// experts and normalizes the result.
class Collectives {
 public:
  // Throws InputError for groups that the kernels cannot take.
  static void check(const Peers& peers);
  // `partial` is as in `destination`, and has no rows where the rank is alone.
  static size_t bytes(const BackendOptions& options, const Matrix& partial);

  Collectives(Stream& stream, const BackendOptions& options, const Matrix& partial);

  // Null where the rank is alone.
  const DeviceGroup* tensor() const { return tensor_.get(); }
  const PeerGroup* experts() const { return experts_ ? &*experts_ : nullptr; }

  struct Destination {
    Matrix matrix;
    bool adds;
  };
  // Where an operation puts what it has to add to `residual`. With tensor ranks, that is `partial`,
  // which is like it.
  Destination destination(RowCount rows, const Matrix& partial, const Matrix& residual);
  // Before anything reads a residual. Returns whether it has also run the norm that it was given.
  bool settle(Stream& stream, const Norm& norm = {}, const Matrix* normed = nullptr);

  // As Backend's.
  void send_on(Stream& stream, RowCount rows, const Matrix& residual);
  void take_over(Stream& stream, RowCount rows, const Matrix& residual) const;

 private:
  struct PendingSum {
    RowCount rows;
    Matrix partial;
    Matrix residual;
  };

  std::unique_ptr<DeviceGroup> tensor_;
  std::optional<PeerGroup> experts_;
  std::unique_ptr<DeviceGroup> with_earlier_;  // The stages on either side, each as a pair.
  std::unique_ptr<DeviceGroup> with_later_;
  std::optional<PendingSum> pending_;
};

}  // namespace warploom::cuda
