// What the engine tells its ranks, and what they report.
//
// A rank first reports a LoadReport. It is then given kStart, unless some rank has failed, and
// reports an empty message. Each later order is one call of its back end. It ends with kStop.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "comm/mesh.h"
#include "engine/rank.h"

namespace warploom {

// The first part of a message.
enum class Order : uint8_t {
  kStart,       // Then the CachePlan.
  kServeCache,  // As in far_cache.h, on a second thread.
  kStep,        // Then `visit_parts`.
  kMasks,       // Then the words.
  kWait,  // The rank that `reports_for` a replica answers with the samples and the ExpertLoad.
  kRun,   // Then a `const RankTask*`, so only within a process. An empty report follows.
  kStop,
};

using RankTask = std::function<void(int number, Rank& rank)>;

auto visit_parts(auto& step, const auto& visit) {
  auto& [sequences, tokens, pages, outputs, biases, resets, history, adapters, states, masks,
         peer_rows, drafts] = step;
  return visit(sequences, tokens, pages, outputs, biases, resets, history, adapters, states, masks,
               peer_rows, drafts);
}

struct LoadReport {
  DevicePlan loaded;
  std::string error;  // Empty if it has loaded.
  bool is_input_error = false;
};

constexpr int reports_for(const Parallelism& parallelism, int replica) {
  return parallelism.rank_of(replica, parallelism.pipeline - 1, 0);
}

// This process's ranks, each on a thread that runs until kStop or until the mesh fails. A failure
// in a step fails the mesh. The arguments must outlive it.
class LocalRanks {
 public:
  LocalRanks(Mesh& mesh, const EngineOptions& options, const Model& model);

  const Rank& rank(int local_rank) const { return ranks_[local_rank].value(); }

 private:
  std::vector<std::optional<Rank>>
      ranks_;  // They outlive all threads, which use each other's memory.
  std::vector<std::jthread> threads_;
};

}  // namespace warploom
