#include "engine/orders.h"

#include <optional>
#include <utility>
#include <vector>

#include "engine/far_cache.h"

namespace warploom {
namespace {

void run_or_fail(Mesh& mesh, int rank, const auto& work) {
  try {
    work();
  } catch (const std::exception& error) {
    mesh.fail(fmt::format("rank {} failed: {}", rank, error.what()));
  }
}

class Obeyer {
 public:
  Obeyer(Mesh& mesh, int rank, const EngineOptions& options, const Model& model,
         std::optional<Rank>& loaded_rank)
      : mesh_(mesh),
        rank_(loaded_rank),
        number_(rank),
        reports_(rank ==
                 reports_for(options.parallelism, rank / options.parallelism.replica_ranks())) {
    LoadReport load;
    try {
      const Peers peers = peers_of(mesh, options.parallelism, rank);
      rank_.emplace(options, model.shard(peers), peers, rank - mesh.first_local_rank());
      load.loaded = {rank_->plan(), rank_->backend().description()};
    } catch (const std::exception& error) {
      load.error = error.what();
      load.is_input_error = dynamic_cast<const InputError*>(&error) != nullptr;
    }
    report(pack_message(load.loaded.plan, load.loaded.device, load.error, load.is_input_error));
  }

  void obey() {
    run_or_fail(mesh_, number_, [&] {
      while (obey_next()) {
      }
    });
  }

 private:
  // Returns false after kStop.
  bool obey_next() {
    MessageReader message(mesh_.receive({0, number_, Channel::kOrders}));
    const auto order = message.next<Order>();
    if (order == Order::kStop) return false;
    Backend& backend = rank_.value().backend();
    if (order == Order::kStart) {
      rank_->start(message.next<CachePlan>());
      report({});
    } else if (order == Order::kServeCache) {
      cache_thread_ = std::jthread([this, ports = rank_->open_caches()] {
        run_or_fail(mesh_, number_, [&] { serve_cache(mesh_, number_, ports); });
      });
    } else if (order == Order::kStep) {
      visit_parts(step_, [&](auto&... parts) { message.read(parts...); });
      rank_->submit(step_);
    } else if (order == Order::kRun) {
      (*message.next<const RankTask*>())(number_, rank_.value());
      report({});
    } else if (order == Order::kMasks) {
      backend.sample_masked(message.next<std::vector<MaskWord>>());
    } else {
      const std::span<const SampleResult> samples = rank_->wait();
      if (reports_) report(pack_message(samples, backend.expert_load()));
    }
    return true;
  }

  void report(Message message) { mesh_.send({number_, 0, Channel::kReports}, std::move(message)); }

  Mesh& mesh_;
  std::optional<Rank>& rank_;
  int number_;
  bool reports_;
  Step step_;
  std::jthread cache_thread_;
};

}  // namespace

LocalRanks::LocalRanks(Mesh& mesh, const EngineOptions& options, const Model& model)
    : ranks_(mesh.local_ranks()) {
  const auto obey = [this, &mesh, &options, &model](int local_rank) {
    const int rank = mesh.first_local_rank() + local_rank;
    run_or_fail(mesh, rank, [&] { Obeyer(mesh, rank, options, model, ranks_[local_rank]).obey(); });
  };
  try {
    for (int i = 0; i < mesh.local_ranks(); ++i) threads_.emplace_back(obey, i);
  } catch (const std::exception& error) {
    mesh.fail(error.what());
  }
}

}  // namespace warploom
