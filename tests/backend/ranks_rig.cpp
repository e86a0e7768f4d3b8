#include "backend/ranks_rig.h"

#include <chrono>
#include <cstdlib>
#include <thread>

#include "comm/mesh.h"

namespace warploom {

void RanksTest::Member::run(int round, int rows, int peer_rows) const {
  if (mix_bits(round * 64 + index) % 50 == 0) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  Step step = rows > 0 ? plain_step(rows) : Step{};
  step.peer_rows = peer_rows;
  backend->submit(step);
  backend->wait();
}

int RanksTest::setting(const char* variable, int fallback) {
  const char* asked = std::getenv(variable);
  return asked != nullptr ? std::stoi(asked) : fallback;
}

void RanksTest::on_ranks(const Parallelism& layout, int most_rows, ExpertsShape experts,
                         int overlap_rows, const std::function<void(const Member&)>& body) {
  Mesh mesh(layout.ranks(), mpi_launch());
  const bool apart = layout.ranks() <= setting("WARPLOOM_TEST_GPUS", 1);
  std::vector<Member> members;
  members.reserve(layout.ranks());
  for (int local = 0; local < mesh.local_ranks(); ++local) {
    const int rank = mesh.first_local_rank() + local;
    members.push_back({rank, make_backend({.limits = {1, most_rows, most_rows, most_rows},
                                           .cache = {1, 1, 64},
                                           .query_heads = 1,
                                           .vocabulary = kVocabulary,
                                           .experts = experts,
                                           .gpu = apart ? rank : 0,
                                           .gpu_sharers = apart ? 1 : mesh.local_ranks(),
                                           .peers = peers_of(mesh, layout, rank),
                                           .overlap_rows = overlap_rows})});
  }
  std::vector<std::jthread> threads;
  threads.reserve(members.size());
  for (const Member& member : members) {
    threads.emplace_back([&] {
      EXPECT_NO_THROW(body(member));
      if (HasFailure()) mesh.fail("another rank has failed");
    });
  }
}

}  // namespace warploom
