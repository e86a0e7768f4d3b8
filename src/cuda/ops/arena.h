// The memory of a Buffer of warploom.ops, which the ranks' processes map from each other. The
// binding lays tensors out in it, alike on every rank. Before it lie an inbox and a ledger.
#pragma once

#include <array>

#include "cuda/kernels/ops_peers.h"
#include "cuda/ops/call.h"

namespace warploom::cuda::ops {

class Arena {
 public:
  explicit Arena(Call& call);

  int ranks() const { return links_.size; }
  int rank() const { return links_.index; }
  const PeerLinks& links() const { return links_; }
  Link link() const;

  // What lies at the same place in that rank's arena.
  template <typename T>
  T* there(int member, T* own) const {
    const auto offset = reinterpret_cast<const char*>(own) - links_.inboxes[rank()];
    return reinterpret_cast<T*>(links_.inboxes[member] + offset);
  }

  // As in Meetings.
  void meet() const { launch("meet_peers"); }
  void arrive() const { launch("arrive_at_peers"); }
  void await() const { launch("await_peers"); }

 private:
  void launch(const char* kernel) const { call_.stream().launch(kernel, {1, 32}, links_); }

  Call& call_;
  PeerLinks links_{};
};

inline ChoiceTable table_of(const Tensor& tensor) { return {tensor.numbers(), tensor.strides[0]}; }

}  // namespace warploom::cuda::ops
