#include "engine/inspection.h"

#include <utility>

#include "base/error.h"
#include "comm/mesh.h"
#include "engine/factory.h"
#include "engine/rank.h"

namespace warploom {
namespace {

DevicePlan rehearse(const EngineOptions& options, const Model& model, const Peers& peers,
                    int number, const std::optional<GpuCard>& card) {
  Rehearsal rehearsal{card};
  Rank rank(options, model, peers, number, &rehearsal);
  rank.start(rank.plan().cache);
  return {rank.plan(), rank.backend().description()};
}

std::vector<DevicePlan> rehearse_all(const EngineOptions& options, const Model& model,
                                     const std::optional<GpuCard>& card) {
  const int count = options.parallelism.ranks();
  if (count == 1) return {rehearse(options, model, {}, 0, card)};
  Mesh mesh(count, {});
  std::vector<DevicePlan> ranks;
  for (int number = 0; number < count; ++number) {
    const Peers peers = peers_of(mesh, options.parallelism, number);
    try {
      ranks.push_back(rehearse(options, model.shard(peers), peers, number, card));
    } catch (const InputError& error) {
      throw InputError("rank {}: {}", number, error.what());
    }
  }
  return ranks;
}

}  // namespace

Inspection inspect(EngineOptions options, const std::optional<PlannedGpu>& gpu) {
  std::optional<GpuCard> card;
  if (gpu) {
    card = idle_card(gpu->name, gpu->bytes);
    options.device = Device::kCuda;
  }
  Inspection found;
  try {
    const Model model = open_model(options);
    found.model = model.info();
    model.check(options.parallelism);
    const std::vector<DevicePlan> ranks = rehearse_all(options, model, card);
    auto [all, device] = plan_of_all(ranks);
    for (const auto& [plan, own_device] : ranks) {
      found.ranks.push_back(
          {plan.memory, plan.page_bytes * all.cache.pages, plan.state_bytes * all.cache.states});
    }
    found.engine = info_of(options, model.info(), all, std::move(device));
    found.precision = precision_text(*found.engine);
  } catch (const InputError& error) {
    found.refusal = error.what();
  }
  return found;
}

}  // namespace warploom
