#include "scheduler/scheduler.h"

#include <gtest/gtest.h>

#include <deque>
#include <map>
#include <numeric>
#include <utility>

#include "scheduler/reply.h"

namespace warploom {
namespace {

constexpr TokenId kEos = 2;
constexpr TokenId kWord = 7;

using Tokens = std::vector<TokenId>;
using Ranges = std::vector<std::pair<int, int>>;

Tokens count_from(TokenId first, int length) {
  Tokens tokens(length);
  std::iota(tokens.begin(), tokens.end(), first);
  return tokens;
}

// The positions [first, end) that each sequence computes.
Ranges computes(const Step& step) {
  Ranges ranges;
  for (const StepSequence& sequence : step.sequences) {
    ranges.emplace_back(sequence.first_position, sequence.first_position + sequence.rows);
  }
  return ranges;
}

struct Sizes {
  int pages = 8;
  int slots = 4;
  int rows = 256;
  int outputs = 4;
  int context = 256;
  bool prefix_caching = true;
  int prompt_context = 0;
  int row_tile = 1;
};

// A scheduler whose steps sample what the test says.
class Script {
 public:
  explicit Script(Sizes sizes)
      : scheduler_({.limits = {sizes.slots, sizes.rows, sizes.outputs, sizes.context},
                    .pages = sizes.pages,
                    .prefix_caching = sizes.prefix_caching,
                    .prompt_context_tokens = sizes.prompt_context,
                    .row_tile = sizes.row_tile,
                    .end_tokens = {kEos}}) {}

  RequestId add(Request request) {
    const RequestId id = replies_.size();
    replies_[id] = {};
    scheduler_.add(id, std::move(request));
    return id;
  }

  void cancel(RequestId id) {
    if (const auto event = scheduler_.cancel(id)) replies_[id].append(*event);
  }

  // An empty step if there is nothing to run.
  Step plan() {
    const Step* step = scheduler_.plan();
    return step != nullptr ? in_flight_.emplace_back(*step) : Step{};
  }

  void retire(TokenId sampled = kWord) {
    std::vector<SampleResult> results;
    for (const StepOutput& output : in_flight_.at(0).outputs) {
      results.push_back({.token = output.given == kSampleToken ? sampled : output.given});
    }
    in_flight_.pop_front();
    for (const auto& [id, event] : scheduler_.retire(results)) replies_[id].append(event);
  }

  Step step() {
    Step planned = plan();
    retire();
    return planned;
  }

  // With two steps in flight. Stops just after the plan that preempts.
  void run_until_preemption() {
    for (plan(), plan(); stats().preemptions == 0; plan()) retire();
  }

  void run() {
    while (!scheduler_.idle()) step();
  }

  const Reply& reply(RequestId id) const { return replies_.at(id); }
  SchedulerStats stats() const { return scheduler_.stats(); }

 private:
  Scheduler scheduler_;
  std::deque<Step> in_flight_;
  std::map<RequestId, Reply> replies_;
};

TEST(Scheduler, ManyQuestionsOnOneDeepPrefixTakeSeveralSteps) {
  Script script({.pages = 1200, .slots = 64, .rows = 8192, .outputs = 64, .context = 70000});
  Tokens prompt(65536 + 100, 5);
  script.add({.prompt = prompt, .max_tokens = 1});
  script.run();
  for (prompt[65536] = 100; prompt[65536] < 164; ++prompt[65536]) {
    script.add({.prompt = prompt, .max_tokens = 1});
  }
  EXPECT_EQ(script.step().tokens.size(), 2048);
  script.run();
  EXPECT_EQ(script.stats().generated_tokens, 65);
}

TEST(Scheduler, ADeepPromptTakesFewerRowsOnlyBesideOthers) {
  constexpr int kLength = 131072;
  for (const bool has_neighbour : {false, true}) {
    Script script({.pages = 2 * kLength / kPageTokens, .rows = 8192, .context = kLength});
    if (has_neighbour) script.add({.prompt = {1}, .max_tokens = 1000});
    script.add({.prompt = Tokens(kLength - 1, 5), .max_tokens = 1});
    int64_t most_pairs = 0;
    for (int position = 0; position < kLength - 1;) {
      const StepSequence deep = script.step().sequences.at(has_neighbour ? 1 : 0);
      most_pairs = std::max(most_pairs, int64_t{deep.rows} * deep.first_position);
      position += deep.rows;
    }
    EXPECT_EQ(ceil_div<int64_t>(most_pairs, 8192 * 8192), has_neighbour ? 2 : 15);
  }
}

TEST(Scheduler, CutsAPromptIntoChunksAndSamplesOnlyAfterTheLast) {
  Script script({.rows = 4});
  script.add({.prompt = count_from(10, 6)});
  const Step first = script.step();
  const Step second = script.step();
  EXPECT_EQ(first.tokens, count_from(10, 4));
  EXPECT_TRUE(first.outputs.empty());
  EXPECT_EQ(second.tokens, count_from(14, 2));
  ASSERT_EQ(second.outputs.size(), 1);
  EXPECT_EQ(second.outputs[0].position, 5);
}

TEST(Scheduler, GivesDecodesTheirRowsBeforePrompts) {
  Script script({.rows = 4});
  script.add({.prompt = count_from(10, 2)});
  script.add({.prompt = count_from(20, 9)});
  EXPECT_EQ(computes(script.step()), (Ranges{{0, 2}, {0, 2}}));
  EXPECT_EQ(computes(script.step()), (Ranges{{2, 3}, {2, 5}}));
}

TEST(Scheduler, TakesATokenInFlightFromTheSlotAndDropsTheSurplusAfterAStop) {
  Script script({});
  const RequestId id = script.add({.prompt = count_from(10, 4)});
  script.plan();
  EXPECT_EQ(script.plan().tokens, Tokens{kTokenFromSlot});

  script.retire(kEos);
  EXPECT_EQ(script.reply(id).finish, FinishReason::kStop);
  EXPECT_EQ(script.stats().pages_in_use, 0);
  script.retire();
  EXPECT_EQ(script.reply(id).tokens(), Tokens{kEos});
}

TEST(Scheduler, IgnoreEosLeavesStopTokensInForce) {
  Script script({});
  const RequestId id = script.add({.prompt = {10}, .ignore_eos = true, .stop_tokens = {kWord}});
  script.plan();
  script.retire(kEos);
  script.run();
  EXPECT_EQ(script.reply(id).tokens(), (Tokens{kEos, kWord}));
  EXPECT_EQ(script.reply(id).finish, FinishReason::kStop);
}

TEST(Scheduler, PlansNoRowPastMaxTokensOrTheContext) {
  Script script({.context = 10});
  const RequestId limited = script.add({.prompt = count_from(10, 4), .max_tokens = 2});
  const RequestId filling = script.add({.prompt = count_from(20, 9)});
  script.plan();
  EXPECT_EQ(computes(script.plan()), (Ranges{{4, 5}}));
  script.retire();
  EXPECT_EQ(computes(script.plan()), Ranges{});
  script.retire();
  EXPECT_EQ(script.reply(limited).finish, FinishReason::kLength);
  EXPECT_EQ(script.reply(filling).finish, FinishReason::kLength);
}

TEST(Scheduler, RequestsThatArriveTogetherShareTheirPrefix) {
  Script script({});
  script.add({.prompt = count_from(10, 70)});
  const RequestId second = script.add({.prompt = count_from(10, 80)});
  EXPECT_EQ(computes(script.step()), (Ranges{{0, 70}, {64, 80}}));
  EXPECT_EQ(script.reply(second).cached_tokens, 64);
  EXPECT_EQ(script.stats().pages_in_use, 3);
}

TEST(Scheduler, SharesNothingWithoutPrefixCaching) {
  Script script({.prefix_caching = false});
  script.add({.prompt = count_from(10, 70)});
  script.add({.prompt = count_from(10, 70)});
  EXPECT_EQ(computes(script.step()), (Ranges{{0, 70}, {0, 70}}));
}

TEST(Scheduler, RecomputesTheLastPageOfACachedPromptButKeepsOneCopy) {
  Script script({});
  script.add({.prompt = count_from(10, 128)});
  script.add({.prompt = count_from(10, 128)});
  const Step step = script.step();
  EXPECT_EQ(computes(step), (Ranges{{0, 128}, {64, 128}}));
  EXPECT_NE(step.pages[1], step.pages[3]);
  EXPECT_EQ(script.stats().pages_in_use, 2);
}

TEST(Scheduler, ReusesAGeneratedPageAsSoonAsItsTokensAreKnown) {
  Script script({});
  Tokens conversation = count_from(10, 63);
  script.add({.prompt = conversation, .max_tokens = 2});
  conversation.insert(conversation.end(), {kWord, kWord});
  script.plan();
  script.plan();  // Fills the page, with a token from the slot.
  script.retire();
  script.add({.prompt = conversation});
  EXPECT_EQ(computes(script.plan()), (Ranges{{64, 65}}));
}

TEST(Scheduler, DoesNotReuseAPageWhoseLastTokenHadNoRow) {
  Script script({});
  Tokens conversation = count_from(10, 63);
  script.add({.prompt = conversation, .max_tokens = 1});
  script.run();
  conversation.insert(conversation.end(), {kWord, kWord});
  script.add({.prompt = conversation});
  EXPECT_EQ(computes(script.plan()), (Ranges{{0, 65}}));
}

TEST(Scheduler, AdmitsOnlyWhatLeavesAPageForEachSequenceThatWillGrow) {
  Script script({.pages = 3, .context = 128});
  script.add({.prompt = count_from(100, 60)});
  script.add({.prompt = count_from(200, 60), .max_tokens = 5});  // Stays within its page.
  script.add({.prompt = count_from(300, 60), .max_tokens = 5});
  EXPECT_EQ(computes(script.step()), (Ranges{{0, 60}, {0, 60}}));
}

Request of_fixed_length(TokenId first, int prompt_tokens, int max_tokens) {
  return {.prompt = count_from(first, prompt_tokens), .max_tokens = max_tokens, .ignore_eos = true};
}

TEST(Scheduler, AdmitsAFixedLengthOnlyIfItsWholeCourseFits) {
  Script script({.pages = 5});
  script.add(of_fixed_length(100, 60, 100));  // Ends on three pages.
  script.add(of_fixed_length(200, 60, 100));
  EXPECT_EQ(computes(script.step()), (Ranges{{0, 60}}));
  script.run();
  EXPECT_EQ(script.stats().preemptions, 0);
  EXPECT_LT(script.stats().steps, 150);  // The second began before the first had ended.
}

TEST(Scheduler, CountsOnThePagesOfAFixedLengthUnlessTheyAreShared) {
  for (const bool shared : {false, true}) {
    Script script({.pages = 5});
    script.add(of_fixed_length(100, 130, 10));
    script.add({.prompt = count_from(shared ? 100 : 300, shared ? 130 : 2), .max_tokens = 5});
    script.step();
    script.add(of_fixed_length(500, 10, 240));  // Ends on four pages.
    EXPECT_EQ(computes(script.step()).size(), shared ? 2 : 3);
  }
}

TEST(Scheduler, StartsTheLastOfTheQueueWithTheOthersRatherThanAlone) {
  for (const int requests : {9, 10}) {
    Script script({.pages = 24, .slots = 16, .outputs = 16});  // For eight at their longest.
    for (int i = 0; i < requests; ++i) script.add(of_fixed_length(100 * i, 10, 150));
    EXPECT_EQ(computes(script.step()).size(), requests == 9 ? 9 : 8);
  }
}

TEST(Scheduler, PreemptsTheYoungestAndKeepsItsTokenInFlight) {
  Script script({.pages = 4, .prefix_caching = false});
  const RequestId older = script.add({.prompt = count_from(100, 60), .max_tokens = 100});
  const RequestId younger = script.add(
      {.prompt = count_from(200, 50), .max_tokens = 100, .sampling = {.presence_penalty = 1}});
  script.run_until_preemption();
  script.retire();
  script.retire();
  EXPECT_EQ(script.reply(older).generated.size(), 70);
  EXPECT_EQ(script.reply(younger).generated.size(), 69);

  while (!script.reply(older).finish) script.step();
  const Step resumed = script.step();
  EXPECT_EQ(computes(resumed), (Ranges{{0, 119}}));
  ASSERT_EQ(resumed.resets.size(), 1);
  EXPECT_EQ(resumed.resets[0].prompt_tokens, 50);
  EXPECT_EQ(resumed.resets[0].generated_tokens, 69);
  script.run();
  EXPECT_EQ(script.reply(younger).generated.size(), 100);
  EXPECT_EQ(script.stats().preemptions, 1);
}

TEST(Scheduler, APreemptedSequenceMayStopOnItsTokenInFlight) {
  Script script({.pages = 4});
  script.add({.prompt = count_from(100, 60), .ignore_eos = true});
  const RequestId younger = script.add({.prompt = count_from(200, 50)});
  script.run_until_preemption();
  script.retire(kEos);
  EXPECT_EQ(script.reply(younger).finish, FinishReason::kStop);
  EXPECT_EQ(script.stats().waiting, 0);
}

TEST(Scheduler, ACancelledSequencesSlotIsReusedAtOnceAndItsResultDropped) {
  Script script({.slots = 1});
  const RequestId cancelled = script.add({.prompt = {10}});
  const RequestId next = script.add({.prompt = {20}});
  script.plan();
  script.cancel(cancelled);
  script.cancel(cancelled);
  EXPECT_EQ(script.plan().tokens, Tokens{20});
  script.retire(kEos);
  script.retire();
  EXPECT_EQ(script.reply(cancelled).finish, FinishReason::kCancelled);
  EXPECT_EQ(script.reply(next).tokens(), Tokens{kWord});
}

TEST(Scheduler, HoldsBackASampleWhoseHistoryDoesNotFitTheStep) {
  Script script({.context = 10});
  script.add({.prompt = count_from(10, 6), .sampling = {.repetition_penalty = 2}});
  script.add({.prompt = count_from(20, 6), .sampling = {.repetition_penalty = 2}});
  const Step first = script.step();
  EXPECT_EQ(computes(first), (Ranges{{0, 6}, {0, 5}}));
  EXPECT_EQ(first.history, count_from(10, 6));
  EXPECT_EQ(script.step().history, count_from(20, 6));
  EXPECT_TRUE(script.step().resets.empty());
}

TEST(Scheduler, ScoresAPromptWithinTheOutputLimitAndWithoutThePrefixCache) {
  Script script({.outputs = 40});
  script.add({.prompt = count_from(10, 70), .max_tokens = 0});
  script.run();
  const RequestId id =
      script.add({.prompt = count_from(10, 70), .max_tokens = 0, .prompt_logprobs = true});
  EXPECT_EQ(computes(script.step()), (Ranges{{0, 40}}));
  EXPECT_EQ(computes(script.step()), (Ranges{{40, 70}}));

  const Reply& reply = script.reply(id);
  ASSERT_EQ(reply.prompt.size(), 69);
  EXPECT_EQ(reply.prompt.front().token, 11);
  EXPECT_EQ(reply.prompt.back().token, 79);
  EXPECT_TRUE(reply.generated.empty());
  EXPECT_EQ(reply.finish, FinishReason::kLength);
}

TEST(Scheduler, StartsByPriorityAndThenByArrivalAndDisplacesNoOne) {
  Script script({.slots = 1});
  script.add({.prompt = {10}, .max_tokens = 2, .priority = 9});
  script.step();
  for (const auto& [token, priority] : Ranges{{11, 0}, {12, -1}, {13, 5}, {14, 0}, {15, -1}}) {
    script.add({.prompt = {token}, .max_tokens = 1, .priority = priority});
  }
  for (const TokenId token : {kWord, 12, 15, 11, 14, 13}) {
    EXPECT_EQ(script.step().tokens, Tokens{token});
  }
}

TEST(Scheduler, ResumesThePreemptedBeforeAnyPriority) {
  Script script({.pages = 4, .prefix_caching = false});
  script.add({.prompt = count_from(100, kPageTokens), .max_tokens = 70});
  script.add({.prompt = count_from(200, kPageTokens), .max_tokens = 70});
  script.run_until_preemption();
  const RequestId urgent = script.add({.prompt = {10}, .max_tokens = 1, .priority = -1});
  while (script.stats().waiting == 2) {
    script.retire();
    script.plan();
  }
  EXPECT_EQ(script.stats().waiting, 0);
  EXPECT_TRUE(script.reply(urgent).generated.empty());
}

TEST(Scheduler, SharesPrefixesOnlyUnderEqualSalts) {
  Script script({.pages = 32});
  const auto cached_under = [&](const std::string& salt) {
    const RequestId id =
        script.add({.prompt = count_from(10, 130), .max_tokens = 1, .cache_salt = salt});
    script.run();
    return script.reply(id).cached_tokens;
  };
  const std::vector<std::string> salts{"", "a", "b", std::string("a\0", 2)};
  for (const std::string& salt : salts) EXPECT_EQ(cached_under(salt), 0);
  for (const std::string& salt : salts) EXPECT_EQ(cached_under(salt), 128);

  const SchedulerStats stats = script.stats();
  EXPECT_EQ(stats.total_pages, 32);
  EXPECT_EQ(stats.prompt_tokens, 8 * 130);
  EXPECT_EQ(stats.queried_tokens, 8 * 130);
  EXPECT_EQ(stats.cached_tokens, 4 * 128);
  EXPECT_EQ(stats.generated_tokens, 8);
}

TEST(Scheduler, TellsThePromptFromWhatWasGeneratedAlsoAfterAPreemption) {
  Script script({.pages = 4, .prefix_caching = false});
  script.add({.prompt = count_from(100, kPageTokens), .max_tokens = 70});
  script.add({.prompt = count_from(200, 60), .max_tokens = 100});
  EXPECT_EQ(script.step().sequences.at(1).prompt_rows, 60);
  EXPECT_EQ(script.step().sequences.at(1).prompt_rows, 0);
  Step step;
  while (script.stats().preemptions == 0 || script.stats().waiting > 0) step = script.step();
  EXPECT_GT(step.sequences.at(0).rows, 2 * 60);
  EXPECT_EQ(step.sequences.at(0).prompt_rows, 60);
}

TEST(Scheduler, TakesAReplyAsAPromptOnlyIfRolesHaveTheSameBits) {
  for (const int prompt_context : {0, 256}) {
    Script script({.prompt_context = prompt_context});
    Tokens tokens = count_from(10, 100);
    script.add({.prompt = tokens, .max_tokens = 100});
    script.run();
    tokens.resize(200, kWord);
    const RequestId next = script.add({.prompt = tokens, .max_tokens = 1});
    script.run();
    EXPECT_EQ(script.reply(next).cached_tokens, prompt_context == 0 ? 192 : 64);
  }
}

TEST(Scheduler, ResumesFromItsOwnGeneratedPagesWhereRolesDiffer) {
  Script script({.pages = 6, .prompt_context = 256});
  const RequestId older = script.add({.prompt = count_from(100, 10), .max_tokens = 200});
  script.add({.prompt = count_from(200, 20), .max_tokens = 200});
  while (script.stats().preemptions == 0) script.step();
  script.cancel(older);
  const Step step = script.step();
  EXPECT_EQ(computes(step), (Ranges{{192, 193}}));
  EXPECT_EQ(step.sequences.at(0).prompt_rows, 0);
}

TEST(Scheduler, BoundsThePromptsOfAStepWithTheirCachedPartsInWholePages) {
  Script script({.pages = 16, .prompt_context = 330});
  for (int i = 0; i < 3; ++i) script.add({.prompt = count_from(10, 130)});
  script.add({.prompt = count_from(200, 130)});
  EXPECT_EQ(computes(script.step()), (Ranges{{0, 130}}));
  EXPECT_EQ(computes(script.step()), (Ranges{{130, 131}, {128, 130}}));
  EXPECT_EQ(computes(script.step()), (Ranges{{131, 132}, {130, 131}, {128, 130}, {0, 128}}));
  EXPECT_EQ(computes(script.step()).back(), std::pair(128, 130));
}

class RowTiles : public testing::Test {
 protected:
  // A prompt of one token is like a decode row.
  void start(int sequences) {
    for (int i = 0; i < sequences; ++i) script_.add({.prompt = {kWord}});
    script_.step();
  }

  Script script_{{.pages = 80, .slots = 40, .rows = 35, .outputs = 40, .row_tile = 16}};
};

TEST_F(RowTiles, TheFewPastATileRestInTurn) {
  start(34);
  for (int step = 0; step < 17; ++step) EXPECT_EQ(script_.step().tokens.size(), 32);
  for (RequestId id = 0; id < 34; ++id) EXPECT_EQ(script_.reply(id).generated.size(), 1 + 16);
}

TEST_F(RowTiles, NoneRestsIfItsTurnWouldComeTooOften) {
  start(35);
  EXPECT_EQ(script_.step().tokens.size(), 35);
}

TEST_F(RowTiles, NoneRestsAfterAStepWithAPrompt) {
  start(32);
  script_.add({.prompt = {kWord, kWord}});
  EXPECT_EQ(script_.step().tokens.size(), 34);
  EXPECT_EQ(script_.step().tokens.size(), 33);
  EXPECT_EQ(script_.step().tokens.size(), 32);
}

TEST_F(RowTiles, OneThatRestsKeepsItsRowOfLaterSteps) {
  start(34);
  for (int i = 0; i < 3; ++i) script_.add({.prompt = {kWord}});
  script_.step();
  EXPECT_EQ(script_.stats().running, 35);
}

}  // namespace
}  // namespace warploom
