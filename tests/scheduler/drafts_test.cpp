#include <gtest/gtest.h>

#include <deque>

#include "scheduler/fake_constraint.h"
#include "scheduler/ngram_drafter.h"
#include "scheduler/scheduler.h"

namespace warploom {
namespace {

using Tokens = std::vector<TokenId>;

TEST(NgramDrafter, FollowsTheLongestMatchAndThenTheLatest) {
  EXPECT_EQ(NgramDrafter().draft(Tokens{1, 2, 3, 7, 8, 9, 2, 3, 5, 1, 2, 3}, 2), (Tokens{7, 8}));
  EXPECT_EQ(NgramDrafter().draft(Tokens{2, 3, 7, 2, 3, 5, 1, 2, 3}, 2), (Tokens{5, 1}));
  EXPECT_EQ(NgramDrafter().draft(Tokens{4, 5, 4, 5}, 5), (Tokens{4, 5, 4, 5, 4}));
  EXPECT_EQ(NgramDrafter().draft(Tokens{1, 2, 3, 2}, 2), Tokens{});
  EXPECT_EQ(NgramDrafter().draft(Tokens{1}, 2), Tokens{});
}

TEST(Backoff, SitsOutLongerWhileDraftsAreWrong) {
  Backoff backoff;
  int drafts = 0;
  for (int turn = 0; turn < 1000; ++turn) {
    if (backoff.rests()) continue;
    ++drafts;
    backoff.note(0);
  }
  EXPECT_LT(drafts, 40);
  backoff.note(1);
  EXPECT_FALSE(backoff.rests());
}

// The rows of the step after the prompts, for so many sequences that only repeat one token.
size_t rows_of_first_decode(int sequences) {
  Scheduler scheduler(
      {.limits = {16, 256, 16, 64}, .pages = 32, .draft_tokens = 4, .draft_rows = 16});
  for (int id = 0; id < sequences; ++id) scheduler.add(id, {.prompt = Tokens(5), .max_tokens = 20});
  scheduler.plan();
  scheduler.retire(std::vector<SampleResult>(sequences));
  return scheduler.plan()->tokens.size();
}

TEST(Drafts, ShrinkAsTheBatchGrows) {
  EXPECT_EQ(rows_of_first_decode(1), 5);
  EXPECT_EQ(rows_of_first_decode(4), 16);
  EXPECT_EQ(rows_of_first_decode(8), 16);
  EXPECT_EQ(rows_of_first_decode(9), 9);
}

TEST(Drafts, LeaveAConstraintsFailureToTheStepThatReachesIt) {
  constexpr int kVocabulary = 32;
  Request request{.constraint = fake_constraint([](const Tokens& reply, TokenId next) {
                    return reply.size() < 2 && next == 7;
                  })};
  TokenFilter filter(request, {}, kVocabulary);
  std::vector<MaskWord> masks(4);
  filter.fill({}, {}, std::span(masks).first(1));
  EXPECT_EQ(filter.fill_ahead({}, Tokens{7, 7, 7}, {}, masks), 1);
  EXPECT_EQ(masks, (std::vector{mask_bit(7), mask_bit(7), ~MaskWord{0}, ~MaskWord{0}}));
  EXPECT_FALSE(filter.ending());
  EXPECT_EQ(filter.fill_ahead({}, Tokens{6, 7, 7}, {}, masks), 0);
}

TEST(Follower, AHeadThatIsAlwaysWrongRunsRarelyAndComesBackOnceItIsRight) {
  constexpr TokenId kWord = 7;
  Scheduler scheduler({.limits = {1, 64, 8, 2048},
                       .pages = 32,
                       .drafter = Drafter::kHead,
                       .draft_tokens = 1,
                       .draft_rows = 8});
  scheduler.add(0, {.prompt = {3, 4, 5}});
  std::deque<Step> in_flight;
  // How many of the next 300 steps are the head's.
  const auto head_steps = [&](TokenId guess) {
    int steps = 0;
    for (int i = 0; i < 300; ++i, in_flight.pop_front()) {
      while (const Step* step = in_flight.size() < 2 ? scheduler.plan() : nullptr) {
        in_flight.push_back(*step);
      }
      const Step& step = in_flight.at(0);
      steps += step.drafts ? 1 : 0;
      scheduler.retire(
          std::vector(step.outputs.size(), SampleResult{.token = step.drafts ? guess : kWord}));
    }
    return steps;
  };
  head_steps(kWord + 1);
  EXPECT_LT(head_steps(kWord + 1), 40);
  head_steps(kWord);
  EXPECT_EQ(head_steps(kWord), 150);
  // Having been right so often, it keeps its cache whole through a bad stretch.
  EXPECT_EQ(head_steps(kWord + 1), 150);
}

}  // namespace
}  // namespace warploom
