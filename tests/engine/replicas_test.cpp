// Replicas share out the requests, and answer each as one rank would.
#include <gtest/gtest.h>

#include <set>

#include "engine/rig.h"
#include "scheduler/fake_constraint.h"
#include "scheduler/replicas.h"

namespace warploom {
namespace {

Request request_of(int index) {
  return {.prompt = random_tokens(10 + 20 * index, index, 512),
          .max_tokens = 20 - index,
          .sampling = {.seed = 1, .presence_penalty = 0.5F, .top_logprobs = 1},
          .ignore_eos = true,
          .constraint = index % 3 == 0 ? fake_constraint(in_chain) : nullptr};
}

void expect_bits_of_one_rank(Device device) {
  const ModelFolder folder({.experts = 5});
  std::vector<Request> requests;
  while (requests.size() < 8) requests.push_back(request_of(static_cast<int>(requests.size())));
  EngineOptions options = folder.options(device);
  options.max_num_batched_tokens = 48;
  Engine one(options);
  const std::vector<Reply> expected = run_together(one, requests);

  for (const Parallelism& parallelism :
       {Parallelism{.data = 2}, {.data = 3, .experts = true}, {1, 2, 2, true}}) {
    spread(options, parallelism);
    Engine engine(options);
    EXPECT_EQ(engine.info().kv_cache_tokens, parallelism.data * one.info().kv_cache_tokens);
    const std::vector<Reply> replies = run_together(engine, requests);
    for (size_t i = 0; i < replies.size(); ++i) expect_same_bits(replies[i], expected[i]);
    expect_same_bits(run_alone(engine, requests[3]), expected[3]);
    EXPECT_EQ(engine.stats().pages_in_use, 0);
    engine.submit(requests[6], [](const Event&) {});  // It is destroyed in mid-step.
  }
}

TEST(Replicas, GiveTheBitsOfOneRankOn_cpu) { expect_bits_of_one_rank(Device::kCpu); }

TEST(Replicas, GiveTheBitsOfOneRankOn_cuda) {
  skip_unless_present(Device::kCuda);
  if (!IsSkipped()) expect_bits_of_one_rank(Device::kCuda);
}

class ChoosingAReplica : public testing::Test {
 protected:
  ChoosingAReplica() {
    while (schedulers.size() < 4) {
      schedulers.emplace_back(SchedulerOptions{.limits = {4, 64, 4, 512}, .pages = 8});
    }
  }

  std::deque<Scheduler> schedulers;
};

TEST_F(ChoosingAReplica, AChatReturnsToTheOneThatHasItsPrefix) {
  std::set<int> chosen;
  for (int seed = 0; seed < 20; ++seed) {
    const int first = choose_replica(schedulers, {.prompt = random_tokens(70, seed, 512)});
    EXPECT_EQ(choose_replica(schedulers, {.prompt = random_tokens(300, seed, 512)}), first);
    chosen.insert(first);
  }
  EXPECT_EQ(chosen.size(), schedulers.size());
}

TEST_F(ChoosingAReplica, OnePrefixStillSpreadsOverAll) {
  const Request request{.prompt = random_tokens(70, 0, 512)};
  for (RequestId id = 0; id < 100; ++id) {
    schedulers[choose_replica(schedulers, request)].add(id, request);
  }
  for (const Scheduler& scheduler : schedulers) EXPECT_GE(scheduler.stats().waiting, 23);
  EXPECT_EQ(summed_stats(schedulers).waiting, 100);
}

}  // namespace
}  // namespace warploom
