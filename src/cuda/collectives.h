#pragma once

#include <optional>

#include "cuda/peer_group.h"

namespace warploom::cuda {

// A rank's groups. A sum over tensor ranks is put off until the residual is read, so that one
// kernel sums a layer's shared and routed experts and normalizes the result.
class Collectives {
 public:
  // Throws InputError for groups that the kernels cannot take.
  static void check(const Peers& peers);
  static size_t bytes(const BackendOptions& options);

  Collectives(Stream& stream, const BackendOptions& options);

  // Null where the rank is alone.
  const PeerGroup* tensor() const { return tensor_ ? &*tensor_ : nullptr; }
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

  std::optional<PeerGroup> tensor_;
  std::optional<PeerGroup> experts_;
  std::optional<PeerGroup> with_earlier_;  // The stages on either side, each as a pair.
  std::optional<PeerGroup> with_later_;
  std::optional<PendingSum> pending_;
};

}  // namespace warploom::cuda
