#include "engine/crew.h"

#include <utility>

#include "engine/far_cache.h"
#include "engine/option_checks.h"

namespace warploom {

void follow_engine(EngineOptions options, const std::function<EngineOptions()>& find) {
  check_parallel_options(options);
  Mesh mesh(options.parallelism.ranks(), options.launch);
  try {
    options = find();
    const Model model(options.folder, options.random_weights, options.max_model_len);
    model.check(options.parallelism);
    const LocalRanks ranks(mesh, options, model);
  } catch (const std::exception& error) {
    mesh.fail(fmt::format("process {} failed: {}", options.launch.process, error.what()));
  }
}

Crew::Crew(EngineOptions options, std::shared_ptr<const Model> model)
    : options_(std::move(options)),
      model_(std::move(model)),
      mesh_(options_.parallelism.ranks(), options_.launch),
      replicas_(options_.parallelism.data),
      ranks_(mesh_, options_, *model_) {}

Crew::~Crew() { order({0, options_.parallelism.ranks()}, pack_message(Order::kStop)); }

DevicePlan Crew::await_loading() {
  std::vector<LoadReport> reports(options_.parallelism.ranks());
  for (int rank = 0; auto& [loaded, error, is_input_error] : reports) {
    MessageReader(mesh_.receive({rank++, 0, Channel::kReports}))
        .read(loaded.plan, loaded.device, error, is_input_error);
  }
  std::vector<DevicePlan> ranks;
  for (const auto& [loaded, error, is_input_error] : reports) {
    if (is_input_error) throw InputError("rank {}: {}", ranks.size(), error);
    if (!error.empty()) throw Error("rank {}: {}", ranks.size(), error);
    ranks.push_back(loaded);
  }
  return plan_of_all(ranks);
}

void Crew::start(const CachePlan& cache) { order_and_wait(pack_message(Order::kStart, cache)); }

std::vector<CachePorts> Crew::open_caches() {
  std::vector<CachePorts> ports;
  for (int rank = 0; rank < options_.parallelism.ranks(); ++rank) {
    if (rank < mesh_.local_ranks()) {
      ports.push_back(ranks_.rank(rank).open_caches());
    } else {
      order(Share{rank, 1}, pack_message(Order::kServeCache));
      ports.push_back(reach_cache(mesh_, rank));
    }
  }
  return ports;
}

// A pipeline's last stage reports each step before it takes the next, which has yet to reach it.
void Crew::submit(int replica, const Step& step) {
  order(replica, visit_parts(step, [](const auto&... parts) {
          return pack_message(Order::kStep, parts...);
        }));
  ++replicas_[replica].unread;
  if (options_.parallelism.pipeline > 1 && step.masks == 0) ask(replica);
}

void Crew::sample_masked(int replica, std::span<const MaskWord> masks) {
  order(replica, pack_message(Order::kMasks, masks));
  if (options_.parallelism.pipeline > 1) ask(replica);
}

StepResults Crew::wait() {
  for (int index = 0; index < std::ssize(replicas_); ++index) {
    if (replicas_[index].unread > 0 && replicas_[index].asked == 0) ask(index);
  }
  Address address{.to = 0, .channel = Channel::kReports};
  MessageReader report(mesh_.receive_any(address));
  const int index = address.from / options_.parallelism.replica_ranks();
  Replica& replica = replicas_[index];
  report.read(samples_, replica.load);
  --replica.unread;
  --replica.asked;
  return {index, samples_};
}

ExpertLoad Crew::expert_load() const {
  ExpertLoad total;
  for (const Replica& replica : replicas_) {
    total.routings += replica.load.routings;
    total.touched += replica.load.touched;
  }
  return total;
}

void Crew::each_rank(const std::function<void(Rank&)>& work) {
  std::vector<std::exception_ptr> errors(options_.parallelism.ranks());
  const RankTask task = [&](int number, Rank& rank) {
    try {
      work(rank);
    } catch (const std::exception&) {
      errors[number] = std::current_exception();
    }
  };
  order_and_wait(pack_message(Order::kRun, &task));
  for (const std::exception_ptr& error : errors) {
    if (error) std::rethrow_exception(error);
  }
}

void Crew::order(Share ranks, const Message& message) {
  for (int rank = ranks.first; rank < ranks.end(); ++rank) {
    mesh_.send({0, rank, Channel::kOrders}, message);
  }
}

void Crew::order(int replica, const Message& message) {
  order(Share{replica, 1}.times(options_.parallelism.replica_ranks()), message);
}

void Crew::order_and_wait(const Message& message) {
  const int ranks = options_.parallelism.ranks();
  order({0, ranks}, message);
  for (int rank = 0; rank < ranks; ++rank) mesh_.receive({rank, 0, Channel::kReports});
}

void Crew::ask(int replica) {
  order(replica, pack_message(Order::kWait));
  ++replicas_[replica].asked;
}

}  // namespace warploom
