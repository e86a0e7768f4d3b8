// Random requests and cancellations against random limits, on a fake device.
#include <gtest/gtest.h>

#include <limits>
#include <map>
#include <random>

#include "scheduler/fake_constraint.h"
#include "scheduler/fake_device.h"
#include "scheduler/scheduler.h"

namespace warploom {
namespace {

constexpr int kRequests = 40;

// A crowd has enough sequences at once for some to rest.
enum class Load : uint8_t { kMixed, kFixedLengths, kCrowd, kPipeline };

class Simulation {
 public:
  explicit Simulation(int seed, Load load = Load::kMixed, Handover handover = Handover::kNone,
                      bool speculates = false, bool recurs = false)
      : speculates_(speculates),
        only_fixed_lengths_(load == Load::kFixedLengths),
        crowd_(load == Load::kCrowd),
        handover_(handover),
        random_(seed),
        stages_(load == Load::kPipeline ? between(2, 4) : 1),
        options_(with_states(crowd_ ? crowd_options() : random_options(), recurs)),
        scheduler_(options_),
        device_(options_),
        steps_in_flight_(stages_ > 1 ? stages_ : between(1, only_fixed_lengths_ ? 2 : 3)) {
    if (stages_ > 1) device_.act_as_pipeline();
  }

  SchedulerStats run() {
    while (requests_.size() < kRequests || !scheduler_.idle()) {
      while (requests_.size() < kRequests && one_in(scheduler_.idle() || crowd_ ? 1 : 3)) add();
      while (scheduler_.steps_in_flight() < steps_in_flight_ && missing_masks_ == 0) {
        if (one_in(150)) cancel_one();
        const Step* step = scheduler_.plan();
        if (step == nullptr) break;
        for (const RequestId id : scheduler_.started()) started_.push_back(id);
        device_.submit(*step);
        ++submitted_;
        missing_masks_ = step->masks;
        give_masks_if_due();
      }
      if (scheduler_.idle()) continue;
      if (scheduler_.steps_in_flight() == 0 && scheduler_.awaits_loans()) {
        scheduler_.is_moving() ? make_a_move() : end_a_loan();
        continue;
      }
      if (scheduler_.is_moving() && one_in(2)) make_a_move();
      if (!loans_.empty() && one_in(4)) end_a_loan();
      // This throws if requests wait and nothing was planned.
      for (const auto& [id, event] : scheduler_.retire(device_.wait())) note(id, event);
      if (one_in(300)) cancel_one();
      give_masks_if_due();
      if (!loans_.empty() || scheduler_.is_moving()) steps_since_oldest_advanced_ = 0;
      EXPECT_LE(++steps_since_oldest_advanced_, options_.limits.sequence_tokens + steps_in_flight_)
          << "the oldest request starves";
      if (testing::Test::HasFailure()) return {};
    }
    for (const auto& [id, loan] : loans_) EXPECT_TRUE(loan.is_last);
    while (!loans_.empty()) end_a_loan();
    while (scheduler_.is_moving()) make_a_move();
    EXPECT_EQ(scheduler_.states_in_use(), 0);
    for (RequestId id = 0; id < requests_.size(); ++id) check_reply(id);
    EXPECT_EQ(scheduler_.stats().pages_in_use, 0);
    return scheduler_.stats();
  }

  int moved_pages() const { return moved_pages_; }

 private:
  int between(int least, int most) {
    return least + static_cast<int>(random_() % (most - least + 1));
  }
  bool one_in(int n) { return between(1, n) == 1; }

  SchedulerOptions random_options() {
    const int slots = between(1, only_fixed_lengths_ ? 8 : 12);  // Too few for a thin batch.
    const int context = between(100, 400);
    return {
        .limits = {.slots = slots,
                   .rows = one_in(4) ? between(1, 8) : between(9, 600),
                   .outputs = slots + (one_in(3) ? 0 : between(1, 100)),
                   .sequence_tokens = context},
        .pages = pages_for(context) + between(0, one_in(4) ? 60 : 12),
        .idle_budget = one_in(3) ? between(0, 4) : kUnlimitedIdle,
        .prefix_caching = !one_in(5),
        .prompt_context_tokens = one_in(2) ? 0 : pages_for(context) * kPageTokens + between(0, 200),
        .stages = stages_,
        .vocabulary = kFakeVocabulary,
        .handover = handover_,
        .draft_tokens = speculates_ ? between(1, 7) : 0,
        .draft_rows = speculates_ ? between(2, 60) : 0};
  }

  SchedulerOptions crowd_options() {
    SchedulerOptions options = random_options();
    options.limits.slots += 24;
    options.limits.outputs += 24;
    options.limits.rows = one_in(3) ? between(17, 24) : between(25, 600);
    options.pages += between(35, 60);
    options.row_tile = between(2, 4);
    return options;
  }

  SchedulerOptions with_states(SchedulerOptions options, bool recurs) {
    if (!recurs) return options;
    StepLimits& limits = options.limits;
    if (handover_ == Handover::kNone && options.prefix_caching && one_in(2)) {
      options.host_pages = between(1, 40);
      options.host_states = between(1, 12);
    }
    const bool moves = handover_ != Handover::kNone || options.host_pages > 0;
    options.states =
        limits.slots + (moves ? kFewestSnapshots : 0) + (one_in(3) ? 0 : between(1, 20));
    if (one_in(3)) options.idle_states = between(0, 4);
    if (options.prompt_context_tokens == 0) return options;
    options.prompt_context_tokens = std::numeric_limits<int>::max();
    limits.rows = std::max(limits.rows, limits.slots + kRoomForAPage);
    limits.outputs = std::max(limits.outputs, limits.slots + kRoomForAPage);
    return options;
  }

  void make_a_move() {
    const std::optional<PageMove> move = scheduler_.next_move();
    if (!move) return;
    device_.move(*move);
    scheduler_.end_move();
  }

  Reply reply_alone(const Request& request, int context_tokens) const {
    return fake_reply(request, context_tokens, options_.prompt_context_tokens != 0);
  }

  // Often an earlier request's prompt and reply, cut anywhere or at a page's end, and continued.
  std::vector<TokenId> random_prompt(int longest) {
    std::vector<TokenId> prompt;
    if (!requests_.empty() && !one_in(3)) {
      const Request& earlier = requests_[random_() % requests_.size()];
      prompt = earlier.prompt;
      if (one_in(3) && std::ssize(prompt) <= longest) return prompt;
      for (const TokenId token : reply_alone(earlier, longest).tokens()) prompt.push_back(token);
      prompt.resize(between(0, static_cast<int>(prompt.size())));
    }
    const int length = one_in(3) ? kPageTokens * between(1, 3) + between(-1, 1)
                                 : between(1, one_in(2) ? kPageTokens : longest);
    while (std::ssize(prompt) < length) prompt.push_back(between(0, kFakeVocabulary - 1));
    prompt.resize(std::min(length, longest));
    return prompt;
  }

  void add() {
    Request request;
    if (!one_in(3)) request.max_tokens = one_in(4) ? between(0, 2) : between(3, 250);
    const int context = options_.limits.sequence_tokens;
    request.prompt = random_prompt(request.max_tokens == 0 ? context : context - 1);
    request.sampling.seed = between(0, 1);
    request.sampling.top_logprobs = between(kNoLogprobs, 2);
    if (one_in(3)) request.sampling.frequency_penalty = 1;
    if (one_in(5)) request.logit_bias = {{between(0, 9), 1}, {between(10, 19), 1}};
    if (one_in(3)) request.stop_tokens = {between(100, 199), between(0, 99)};
    request.prompt_logprobs = one_in(4);
    if (one_in(10)) request.constraint = fake_constraint(in_chain);
    if (one_in(4)) request.priority = between(-2, 2);
    if (one_in(6)) request.cache_salt = "salt";
    request.ignore_eos = one_in(2);
    if (speculates_) {  // So few tokens repeat, and drafts are often right.
      request.sampling.top_k = between(1, 3);
      if (one_in(3)) request.stop_tokens = {between(1, 2)};
      if (one_in(4)) request.constraint = fake_constraint(in_chain);
    }
    if (crowd_) {  // Each outgrows its spare page, which admission cannot foresee.
      request.prompt.resize(kPageTokens - between(0, 9));
      request.max_tokens = between(100, 250);
      request.ignore_eos = true;
      request.stop_tokens = {kFakeVocabulary};
      request.constraint = {};
    }
    if (only_fixed_lengths_) {
      request = {.prompt = request.prompt, .max_tokens = between(1, 250), .ignore_eos = true};
      request.prompt.resize(std::min<int>(std::ssize(request.prompt), context - 1));
      request.cache_salt = std::to_string(requests_.size());
    }
    if (handover_ != Handover::kNone && !one_in(5)) {
      request.borrower = [this](const Loan& news) { borrow(news); };
    }
    scheduler_.add(requests_.size(), request);
    requests_.push_back(request);
    replies_.emplace_back();
  }

  void borrow(const Loan& news) {
    EXPECT_EQ(loans_.contains(news.id), !news.pages.empty() || news.is_last);
    Loan& loan = loans_[news.id];
    EXPECT_FALSE(loan.is_last);
    if (loan.pages.empty()) loan.first_page = news.first_page;
    EXPECT_EQ(loan.end_page(), news.first_page);
    loan.pages.insert(loan.pages.end(), news.pages.begin(), news.pages.end());
    loan.is_last = news.is_last;
    loan.state = news.state;
    EXPECT_EQ(news.state != kNoState, options_.states > 0 && news.is_last && !news.pages.empty());
    if (news.pages.empty()) return;
    EXPECT_EQ(news.steps, submitted_ + (handover_ == Handover::kGives ? 1 : 0));
  }

  // A giver's pages must still be right, and a taker gets all, some or none of its own.
  void end_a_loan() {
    const auto any = std::next(loans_.begin(), between(0, static_cast<int>(loans_.size()) - 1));
    const auto [id, loan] = *any;
    if (!loan.is_last && (handover_ == Handover::kTakes || !one_in(100))) return;
    const std::vector<TokenId>& prompt = requests_[id].prompt;
    const int lent = static_cast<int>(loan.pages.size());
    EXPECT_LT(loan.end_page() * kPageTokens, std::ssize(prompt));
    const int written = handover_ == Handover::kGives ? 0 : one_in(4) ? between(0, lent) : lent;
    for (int i = 0; i < lent; ++i) {
      if (handover_ == Handover::kGives) {
        EXPECT_TRUE(device_.has_page(loan.pages[i], prompt, i));
      } else {
        const std::vector<TokenId> other(prompt.size());
        device_.put_page(loan.pages[i], i < written ? prompt : other, loan.first_page + i);
      }
    }
    if (loan.state != kNoState && handover_ == Handover::kGives) {
      EXPECT_TRUE(device_.has_state(loan.state, prompt, loan.end_page() - 1));
    } else if (loan.state != kNoState) {
      device_.put_state(loan.state, written == lent ? prompt : std::vector<TokenId>(prompt.size()),
                        loan.end_page() - 1);
    }
    moved_pages_ += lent;
    loans_.erase(any);
    scheduler_.end_loan(id, written);
  }

  void give_masks_if_due() {
    if (missing_masks_ == 0 || !scheduler_.knows_last_tokens()) return;
    const size_t words = mask_words(kFakeVocabulary);
    std::vector<MaskWord> masks(missing_masks_ * words);
    for (int i = 0; i < missing_masks_; ++i) scheduler_.fill_mask(i, masks);
    device_.sample_masked(masks);
    missing_masks_ = 0;
  }

  void cancel_one() {
    const RequestId id = random_() % requests_.size();
    const std::optional<Event> event = scheduler_.cancel(id);
    EXPECT_EQ(event.has_value(), !replies_[id].finish);
    if (event) note(id, *event);
  }

  void note(RequestId id, const Event& event) {
    replies_[id].append(event);
    if (!started_.empty() && id == started_.front()) steps_since_oldest_advanced_ = 0;
    while (!started_.empty() && replies_[started_.front()].finish) started_.pop_front();
  }

  void check_reply(RequestId id) {
    SCOPED_TRACE(testing::Message() << "request " << id);
    const Reply& reply = replies_[id];
    Reply expected = reply_alone(requests_[id], options_.limits.sequence_tokens);
    if (reply.finish == FinishReason::kCancelled) {
      expected.finish = reply.finish;
      expected.prompt.resize(std::min(expected.prompt.size(), reply.prompt.size()));
      expected.generated.resize(std::min(expected.generated.size(), reply.generated.size()));
    }
    expect_same_bits(reply, expected);
  }

  bool speculates_;
  bool only_fixed_lengths_;
  bool crowd_;
  Handover handover_;
  std::mt19937 random_;
  int stages_;
  SchedulerOptions options_;
  Scheduler scheduler_;
  FakeDevice device_;
  int steps_in_flight_;
  std::vector<Request> requests_;  // By id, as are the replies.
  std::vector<Reply> replies_;
  std::deque<RequestId> started_;  // From the oldest that is unfinished.
  int missing_masks_ = 0;          // Of the last step.
  int steps_since_oldest_advanced_ = 0;
  int64_t submitted_ = 0;
  std::map<RequestId, Loan> loans_;  // Each with all its news so far.
  int moved_pages_ = 0;
};

TEST(Simulation, EveryRequestGetsTheTokensThatItWouldAlone) {
  int64_t preemptions = 0;
  int64_t cached_tokens = 0;
  for (int seed = 0; seed < 200 && !HasFailure(); ++seed) {
    SCOPED_TRACE(testing::Message() << "seed " << seed);
    const SchedulerStats stats = Simulation(seed).run();
    preemptions += stats.preemptions;
    cached_tokens += stats.cached_tokens;
  }
  EXPECT_GT(preemptions, 200);
  EXPECT_GT(cached_tokens, 200 * kPageTokens);
}

TEST(Simulation, RestsChangeNoToken) {
  int64_t preemptions = 0;
  for (int seed = 0; seed < 50 && !HasFailure(); ++seed) {
    SCOPED_TRACE(testing::Message() << "seed " << seed);
    preemptions += Simulation(seed, Load::kCrowd).run().preemptions;
  }
  EXPECT_GT(preemptions, 50);
}

TEST(Simulation, StagesChangeNoToken) {
  int64_t preemptions = 0;
  for (int seed = 0; seed < 50 && !HasFailure(); ++seed) {
    SCOPED_TRACE(testing::Message() << "seed " << seed);
    preemptions += Simulation(seed, Load::kPipeline).run().preemptions;
  }
  EXPECT_GT(preemptions, 50);
}

TEST(Simulation, LoansChangeNoTokenAndLoseNoPage) {
  for (const Handover handover : {Handover::kGives, Handover::kTakes}) {
    int64_t preemptions = 0;
    int moved_pages = 0;
    for (int seed = 0; seed < 50 && !HasFailure(); ++seed) {
      SCOPED_TRACE(testing::Message() << "seed " << seed);
      Simulation simulation(seed, seed % 4 == 0 ? Load::kPipeline : Load::kMixed, handover);
      preemptions += simulation.run().preemptions;
      moved_pages += simulation.moved_pages();
    }
    EXPECT_GT(preemptions, 25);
    EXPECT_GT(moved_pages, 300);
  }
}

TEST(Simulation, DraftsChangeNoToken) {
  SchedulerStats all;
  for (int seed = 0; seed < 150 && !HasFailure(); ++seed) {
    SCOPED_TRACE(testing::Message() << "seed " << seed);
    const Handover handover = seed % 5 < 3    ? Handover::kNone
                              : seed % 5 == 3 ? Handover::kGives
                                              : Handover::kTakes;
    const SchedulerStats stats =
        Simulation(seed, seed % 4 == 0 ? Load::kPipeline : Load::kMixed, handover, true).run();
    all.preemptions += stats.preemptions;
    all.draft_tokens += stats.draft_tokens;
    all.accepted_draft_tokens += stats.accepted_draft_tokens;
  }
  EXPECT_GT(all.preemptions, 50);
  EXPECT_GT(all.accepted_draft_tokens, 10'000);
  EXPECT_GT(all.draft_tokens - all.accepted_draft_tokens, 10'000);
}

TEST(Simulation, StatesChangeNoTokenAndNoneIsLost) {
  SchedulerStats all;
  int moved_pages = 0;
  for (int seed = 0; seed < 200 && !HasFailure(); ++seed) {
    SCOPED_TRACE(testing::Message() << "seed " << seed);
    const Handover handover = seed % 5 < 3    ? Handover::kNone
                              : seed % 5 == 3 ? Handover::kGives
                                              : Handover::kTakes;
    const Load load = seed % 4 == 0    ? Load::kPipeline
                      : seed % 28 == 1 ? Load::kCrowd
                                       : Load::kMixed;
    Simulation simulation(seed, load, handover, seed % 3 == 0, true);
    const SchedulerStats stats = simulation.run();
    all.preemptions += stats.preemptions;
    all.cached_tokens += stats.cached_tokens;
    all.host_cached_tokens += stats.host_cached_tokens;
    all.accepted_draft_tokens += stats.accepted_draft_tokens;
    moved_pages += simulation.moved_pages();
  }
  EXPECT_GT(all.preemptions, 50);
  EXPECT_GT(all.cached_tokens, 200 * kPageTokens);
  EXPECT_GT(all.host_cached_tokens, 50 * kPageTokens);
  EXPECT_GT(all.accepted_draft_tokens, 5'000);
  EXPECT_GT(moved_pages, 500);
}

TEST(Stages, EachHasAStepOfItsShareOfTheSequences) {
  Scheduler scheduler({.limits = {9, 64, 9, 64}, .pages = 18, .stages = 3});
  for (RequestId id = 0; id < 9; ++id) scheduler.add(id, {.prompt = {1}, .max_tokens = 20});
  ASSERT_EQ(scheduler.plan()->sequences.size(), 9);
  EXPECT_EQ(scheduler.plan(), nullptr);  // No token is known yet.
  scheduler.retire(std::vector<SampleResult>(9));
  for (int step = 0; step < 12; ++step) {
    if (step >= 3) scheduler.retire(std::vector<SampleResult>(3));
    const Step* planned = scheduler.plan();
    ASSERT_EQ(planned->sequences.size(), 3);
    EXPECT_EQ(planned->sequences[0].first_position, 1 + step / 3);
  }
}

TEST(Simulation, FixedLengthsDoNotPreemptEachOther) {
  for (int seed = 0; seed < 50 && !HasFailure(); ++seed) {
    EXPECT_EQ(Simulation(seed, Load::kFixedLengths).run().preemptions, 0) << seed;
  }
}

}  // namespace
}  // namespace warploom
