// Where snapshots are taken and used. The simulation checks that no token changes.
#include <gtest/gtest.h>

#include <limits>
#include <map>
#include <utility>

#include "base/error.h"
#include "scheduler/fake_device.h"
#include "scheduler/scheduler.h"

namespace warploom {
namespace {

constexpr int kAsOnAGpu = std::numeric_limits<int>::max();

using Tokens = std::vector<TokenId>;
using Ranges = std::vector<std::pair<int, int>>;

// The first `shared` are the same for every `tail`.
Tokens prompt_of(int length, TokenId tail = 0, int shared = 0) {
  Tokens tokens(length, tail);
  std::fill_n(tokens.begin(), shared, kFakeVocabulary - 1);
  return tokens;
}

SchedulerOptions hybrid(int pages = 32, int states = 12) {
  return {.limits = {4, 1024, 128, 512}, .pages = pages, .states = states};
}

class Rig {
 public:
  explicit Rig(const SchedulerOptions& options)
      : scheduler(options), options_(options), device_(options) {}

  RequestId add(Tokens prompt, int max_tokens = 1) {
    return add_request({.prompt = std::move(prompt), .max_tokens = max_tokens});
  }

  RequestId add_request(const Request& request) {
    requests_.push_back(request);
    scheduler.add(requests_.size() - 1, request);
    return requests_.size() - 1;
  }

  // The positions [first, end) that each sequence computes.
  Ranges step() {
    const Step* planned = scheduler.plan();
    if (planned == nullptr) throw Error("no step was planned");
    last = *planned;
    device_.submit(last);
    for (const auto& [id, event] : scheduler.retire(device_.wait())) {
      replies[id].append(event);
      if (!event.finish) continue;
      expect_same_bits(replies[id], fake_reply(requests_[id], options_.limits.sequence_tokens,
                                               options_.prompt_context_tokens != 0));
    }
    Ranges ranges;
    for (const StepSequence& sequence : last.sequences) {
      ranges.emplace_back(sequence.first_position, sequence.first_position + sequence.rows);
    }
    return ranges;
  }

  // Where a request that runs alone begins.
  int start_of(const Request& request) {
    add_request(request);
    const int first = step().front().first;
    while (!scheduler.idle()) step();
    return first;
  }
  int start_of(Tokens prompt) {
    return start_of(Request{.prompt = std::move(prompt), .max_tokens = 1});
  }

  Scheduler scheduler;
  Step last;
  std::map<RequestId, Reply> replies;

 private:
  SchedulerOptions options_;
  FakeDevice device_;
  std::vector<Request> requests_;
};

TEST(States, ARepeatStartsAtTheLastPageEndBeforeItsLastToken) {
  Rig run(hybrid());
  for (const auto& [length, start] : {std::pair{64, 0}, {65, 64}, {192, 128}, {200, 192}}) {
    EXPECT_EQ(run.start_of(prompt_of(length, length % 100)), 0);
    EXPECT_EQ(run.start_of(prompt_of(length, length % 100)), start);
  }
  EXPECT_EQ(run.start_of(Request{.prompt = prompt_of(200), .max_tokens = 1, .cache_salt = "other"}),
            0);
  run.scheduler.forget_prefixes(true);
  EXPECT_EQ(run.start_of(prompt_of(200)), 0);
}

TEST(States, SamplesWaitAStepAndKeepTheirSlots) {
  Rig run(hybrid());
  for (const TokenId tail : {1, 1, 1, 2, 3}) run.add(prompt_of(140, tail), 9);
  EXPECT_EQ(run.step(), (Ranges{{0, 140}, {0, 140}}));
  EXPECT_EQ(run.step(), (Ranges{{140, 141}, {140, 141}, {128, 140}, {128, 140}}));
}

TEST(States, TheSecondPromptAfterASystemPromptLeavesASnapshotForTheThird) {
  Rig run(hybrid());
  for (const TokenId tail : {1, 2, 3}) run.add(prompt_of(300, tail, 130));
  EXPECT_EQ(run.step(), (Ranges{{0, 300}, {0, 192}}));
  EXPECT_EQ(run.last.states[1].snapshot.rows, 128);
  // It writes no page that the first has published.
  EXPECT_NE(run.last.pages[run.last.sequences[1].first_page], run.last.pages[0]);
  EXPECT_EQ(run.step(), (Ranges{{192, 300}, {128, 300}}));
  EXPECT_EQ(run.start_of(prompt_of(300, 2, 130)), 256);
}

TEST(States, TheNextTurnStartsAfterTheReplyUnlessRolesDiffer) {
  for (const auto& [bound, start] : {std::pair{0, 256}, {kAsOnAGpu, 64}}) {
    SchedulerOptions options = hybrid(32, 4);
    options.prompt_context_tokens = bound;
    Rig run(options);
    Tokens chat = prompt_of(100);
    run.start_of(Request{.prompt = chat, .max_tokens = 200});
    for (const TokenId token : run.replies[0].tokens()) chat.push_back(token);
    EXPECT_EQ(run.start_of(chat), start);
    EXPECT_EQ(run.start_of(prompt_of(100)), 64);  // Those of the reply replaced each other.
  }
}

TEST(States, APreemptedSequenceResumesFromItsLatest) {
  for (const int bound : {0, kAsOnAGpu}) {
    SchedulerOptions options = hybrid(8);
    options.prompt_context_tokens = bound;
    Rig run(options);
    run.add(prompt_of(10, 1), 240);  // It ends in its fourth page, and so evicts nothing.
    run.add(prompt_of(40, 2), 300);
    while (!run.replies[0].finish) run.step();
    EXPECT_EQ(run.scheduler.stats().preemptions, 1);
    EXPECT_EQ(run.step(), (Ranges{{256, 257}}));
  }
}

TEST(States, SnapshotsGoOldestFirstAndWithTheirPages) {
  Rig few_states(hybrid(32, 4));
  for (const TokenId tail : {1, 2, 3, 1, 4}) few_states.start_of(prompt_of(70, tail));
  EXPECT_EQ(few_states.start_of(prompt_of(70, 1)), 64);
  EXPECT_EQ(few_states.start_of(prompt_of(70, 2)), 0);

  Rig few_pages(hybrid(8));
  few_pages.start_of(prompt_of(70, 1));
  few_pages.start_of(prompt_of(500, 2));
  EXPECT_EQ(few_pages.start_of(prompt_of(70, 1)), 0);
}

TEST(States, IdleSnapshotsStayWithinTheirBudget) {
  SchedulerOptions options = hybrid(64, 40);
  options.idle_states = 3;
  Rig run(options);
  StateId highest = 0;
  for (TokenId tail = 0; tail < 20; ++tail) {
    run.start_of(prompt_of(70, tail));
    highest = std::max({highest, run.last.states[0].kept.state, run.last.states[0].snapshot.state});
  }
  EXPECT_EQ(highest + 1, 2 + options.idle_states);
}

TEST(States, WhereRolesDifferAPromptGetsAPageBesideAllThatDecode) {
  SchedulerOptions options = hybrid();
  options.prompt_context_tokens = kAsOnAGpu;
  options.limits.rows = options.limits.outputs = 4 + kRoomForAPage;
  Rig run(options);
  for (const TokenId tail : {1, 2, 3}) run.add({tail}, 20);
  run.add_request({.prompt = prompt_of(150), .max_tokens = 1, .prompt_logprobs = true});
  for (const auto& rows : Ranges{{0, 64}, {64, 128}, {128, 150}})
    EXPECT_EQ(run.step().back(), rows);

  --options.limits.rows;
  EXPECT_THROW(Scheduler{options}, Error);
}

}  // namespace
}  // namespace warploom
