#pragma once

#include <memory>
#include <optional>

#include "cuda/split_rows.h"

namespace warploom::cuda {

// A rank's groups: through peer memory within a process, and else through NCCL. A sum over tensor
// ranks is put off until the residual is read, so that one kernel sums a layer's shared and routed
// experts and normalizes the result.
class Collectives {
 public:
  // Throws InputError for groups that the kernels cannot take.
  static void check(const Peers& peers);
  // `partial` is as in `destination`, and has no rows where the rank is alone.
  static size_t bytes(const BackendOptions& options, const Matrix& partial, int multiprocessors);

  Collectives(Stream& stream, const BackendOptions& options, const Matrix& partial);

  // Null where the rank is alone.
  const DeviceGroup* tensor() const { return tensor_.get(); }
  // Also null where the group spans processes.
  const PeerGroup* near_tensor() const { return dynamic_cast<const PeerGroup*>(tensor_.get()); }
  const PeerGroup* experts() const { return experts_ ? &*experts_ : nullptr; }

  struct Destination {
    Matrix matrix;
    bool adds;
  };
  // Where an operation puts what it has to add to `residual`. With tensor ranks, that is `partial`,
  // which is like it.
  Destination destination(RowCount rows, const Matrix& partial, const Matrix& residual);
  // For an operation that can send that on as it writes it, if the rows overlap.
  std::optional<Transfer> scatter();
  // Where each tensor rank has added to its `share_of` the rows.
  void note_own_rows(Stream& stream, RowCount rows, const Matrix& residual);

  // Before anything reads the rank's own rows of a residual, or all of them.
  void settle(Stream& stream);
  void make_whole(Stream& stream);
  // Returns false, and does nothing, unless `in` is a residual that needs more than a norm.
  bool normalize(Stream& stream, const Norm& norm, const Matrix& in, const Matrix& out);
  // For a product that reads `in`, if that has only the rank's own rows.
  std::optional<Transfer> gather(Stream& stream, const Matrix& in);

  // As Backend's.
  void send_on(Stream& stream, RowCount rows, const Matrix& residual);
  void take_over(Stream& stream, RowCount rows, const Matrix& residual) const;

 private:
  struct PendingSum {
    RowCount rows;
    Matrix partial;
    Matrix residual;
    bool is_scattered = false;
  };

  bool splits(RowCount rows) const { return rows.overlaps && split_; }
  void sum(Stream& stream, const Norm& norm, const Matrix& normed);

  std::unique_ptr<DeviceGroup> tensor_;
  std::optional<PeerGroup> experts_;
  std::optional<SplitRows> split_;
  std::unique_ptr<DeviceGroup> with_earlier_;  // The stages on either side, each as a pair.
  std::unique_ptr<DeviceGroup> with_later_;
  std::optional<PendingSum> pending_;
};

}  // namespace warploom::cuda
