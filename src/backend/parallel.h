// How a model is spread over ranks.
#pragma once

#include "backend/shares.h"
#include "comm/group.h"

namespace warploom {

// Ranks count through a stage's tensor ranks, then through a replica's stages, then the replicas.
struct Parallelism {
  int tensor = 1;
  int pipeline = 1;
  int data = 1;
  // A stage's ranks, in all replicas, each hold some experts whole. Otherwise a tensor rank holds a
  // part of every expert.
  bool experts = false;

  constexpr int replica_ranks() const { return tensor * pipeline; }
  constexpr int ranks() const { return replica_ranks() * data; }
  constexpr int rank_of(int replica, int stage, int tensor_index) const {
    return (replica * pipeline + stage) * tensor + tensor_index;
  }
};

// From so many rows in a step, GPUs move rows to each other while their products run.
inline constexpr int kOverlapRows = 1024;

// One rank's groups.
struct Peers {
  Group tensor;    // They have the same rows, and each a part of every layer.
  Group pipeline;  // They have the same steps, and each some of the layers.
  Group experts;   // Whole tensor groups, unless it is of one rank.

  const Group& sharing_layers() const { return experts.size() > 1 ? experts : tensor; }
  bool is_alone() const { return sharing_layers().size() == 1 && pipeline.size() == 1; }
  // Whose tokens may come to this rank's experts.
  int replicas() const { return ceil_div(experts.size(), tensor.size()); }
};

Peers peers_of(Mesh& mesh, const Parallelism& parallelism, int rank);

inline Share share_of(int count, const Group& group) {
  return share_of(count, group.size(), group.index());
}

}  // namespace warploom
