#include "backend/parallel.h"

#include <utility>
#include <vector>

namespace warploom {

Peers peers_of(Mesh& mesh, const Parallelism& parallelism, int rank) {
  const int replica = rank / parallelism.replica_ranks();
  const int stage = rank / parallelism.tensor % parallelism.pipeline;
  const int index = rank % parallelism.tensor;
  const auto group = [&](int size, const auto& rank_at) {
    std::vector<int> ranks(size);
    for (int i = 0; i < size; ++i) ranks[i] = rank_at(i);
    return Group(mesh, std::move(ranks), rank);
  };
  const int tensor = parallelism.tensor;
  Peers peers{
      group(tensor, [&](int i) { return parallelism.rank_of(replica, stage, i); }),
      group(parallelism.pipeline, [&](int i) { return parallelism.rank_of(replica, i, index); })};
  if (!parallelism.experts) return peers;
  peers.experts = group(parallelism.data * tensor,
                        [&](int i) { return parallelism.rank_of(i / tensor, stage, i % tensor); });
  return peers;
}

}  // namespace warploom
