// The engine's thread, on a fake device with two steps in flight.
#include "engine/loop.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <future>
#include <thread>

#include "base/error.h"
#include "engine/rig.h"
#include "scheduler/fake_constraint.h"
#include "scheduler/fake_device.h"

namespace warploom {
namespace {

class LoopTest : public testing::Test {
 protected:
  static constexpr StepLimits kLimits{.slots = 4, .rows = 50, .outputs = 8, .sequence_tokens = 256};
  static constexpr int kPages = 8;

  static Request request(uint64_t seed) {
    return {.prompt = random_tokens(60, seed, kFakeVocabulary),
            .max_tokens = 150,
            .constraint = seed % 3 == 2 ? fake_constraint(in_chain) : nullptr};
  }

  static Reply expected(uint64_t seed) {
    return fake_reply(request(seed), kLimits.sequence_tokens);
  }

  void submit(const Step& step) {
    if (++submitted == failing_step) throw Error("the device fell off the bus");
    if (during_forward) during_forward();
    device.submit(step);
    most_in_flight = std::max(most_in_flight, submitted - awaited);
  }

  std::span<const SampleResult> wait() {
    ++awaited;
    return device.wait();
  }

  FakeDevice device{kLimits, kPages};
  std::function<void()> during_forward;
  int failing_step = 0;
  int submitted = 0;
  int awaited = 0;
  int most_in_flight = 0;
  Replies replies;
  Loop loop{{.limits = kLimits, .pages = kPages, .vocabulary = kFakeVocabulary},
            {.steps_in_flight = 2,
             .submit = [this](int, const Step& step) { submit(step); },
             .sample_masked = [this](int, auto masks) { device.sample_masked(masks); },
             .wait = [this] { return StepResults{0, wait()}; },
             .expert_load = [] { return ExpertLoad{}; }}};
};

TEST_F(LoopTest, ServesManyThreadsWithTwoStepsInFlight) {
  constexpr int kThreads = 8;
  {
    std::vector<std::jthread> threads;
    threads.reserve(kThreads);
    for (int i = 0; i < kThreads; ++i) {
      threads.emplace_back([this, i, sink = replies.sink()] { loop.submit({{request(i), sink}}); });
    }
  }
  const std::vector<Reply> finished = replies.wait_for_all();
  for (int i = 0; i < kThreads; ++i) expect_same_bits(finished[i], expected(i));
  EXPECT_EQ(most_in_flight, 2);
}

TEST_F(LoopTest, AFailedStepEndsEveryRequestAndTheEngine) {
  failing_step = 5;
  std::vector<Engine::Submission> submissions(6);  // Some still wait for a slot.
  for (auto& submission : submissions) submission = {request(0), replies.sink()};
  loop.submit(submissions);
  for (const Reply& reply : replies.wait_for_all()) {
    EXPECT_EQ(reply.finish, FinishReason::kError);
    EXPECT_EQ(reply.error, "the device fell off the bus");
  }
  EXPECT_EQ(loop.failure(), "the device fell off the bus");
  EXPECT_THROW(loop.submit(submissions), Error);
}

TEST_F(LoopTest, ASinkThatThrowsLosesOnlyItsOwnRequest) {
  const auto throwing = [record = replies.sink()](Event event) {
    record(std::move(event));
    throw Error("the client is gone");
  };
  loop.submit({{request(0), throwing}, {request(1), replies.sink()}});
  const std::vector<Reply> finished = replies.wait_for_all();
  EXPECT_EQ(finished[0].finish, FinishReason::kCancelled);
  expect_same_bits(finished[1], expected(1));
}

TEST_F(LoopTest, StoppingCancelsWhatIsUnfinishedAndWaitsForTheDevice) {
  // The sink holds the thread at the first token, until submissions are refused.
  std::promise<void> started;
  const std::future<void> has_started = started.get_future();
  const auto hold = [&, record = replies.sink()](const Event& event) {
    record(event);
    if (event.finish) return;
    started.set_value();
    for (;; std::this_thread::yield()) loop.submit({});
  };
  loop.submit({{request(0), hold}});
  ASSERT_EQ(has_started.wait_for(kDeadline), std::future_status::ready);
  loop.submit({{request(1), replies.sink()}});
  loop.stop();
  for (const Reply& reply : replies.wait_for_all()) {
    EXPECT_EQ(reply.finish, FinishReason::kCancelled);
  }
  EXPECT_EQ(awaited, submitted);
}

TEST_F(LoopTest, FillsMasksWhileTheForwardPassRuns) {
  std::promise<void> matching;
  const std::future<void> is_matching = matching.get_future();
  during_forward = [&] { EXPECT_EQ(is_matching.wait_for(kDeadline), std::future_status::ready); };
  const auto rule = [&](const std::vector<TokenId>&, TokenId token) {
    if (token == 0) matching.set_value();
    return token == 7;
  };
  loop.submit(
      {{{.prompt = {1}, .max_tokens = 1, .constraint = fake_constraint(rule)}, replies.sink()}});
  EXPECT_EQ(replies.wait_for_all()[0].tokens(), std::vector{7});
}

TEST_F(LoopTest, IsStalledOnlyWhileItHasWork) {
  const auto before = std::chrono::steady_clock::now();
  EXPECT_EQ(loop.stalled_for().count(), 0);
  EXPECT_EQ(loop.stats().total_pages, kPages);
  during_forward = [&] {
    const auto first = loop.stalled_for();
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
    EXPECT_GT(loop.stalled_for(), first);
  };
  loop.submit({{{.prompt = {1}, .max_tokens = 3}, replies.sink()}});
  EXPECT_GE(replies.wait_for_all()[0].scheduled, before);
  EXPECT_EQ(loop.stalled_for().count(), 0);
}

TEST(LoopOfReplicas, IsStalledWhileOneHangsAndAnotherGoesOn) {
  const SchedulerOptions options{.limits = {4, 50, 8, 256}, .pages = 8};
  std::array devices{FakeDevice(options.limits, 8), FakeDevice(options.limits, 8)};
  std::atomic<bool> hangs = true;  // Replica 0, while the other has a step to end.
  std::array<int, 2> unread{};
  std::promise<std::chrono::steady_clock::duration> stalled;
  Replies replies;
  Loop loop(options, {.replicas = 2,
                      .submit =
                          [&](int replica, const Step& step) {
                            devices[replica].submit(step);
                            ++unread[replica];
                          },
                      .wait =
                          [&] {
                            const int replica = unread[1];
                            if (replica == 1)
                              std::this_thread::sleep_for(std::chrono::milliseconds(5));
                            if (replica == 0 && hangs.exchange(false))
                              stalled.set_value(loop.stalled_for());
                            --unread[replica];
                            return StepResults{replica, devices[replica].wait()};
                          },
                      .expert_load = [] { return ExpertLoad{}; }});
  const Request request{.prompt = {1}, .max_tokens = 10};
  loop.submit({{request, replies.sink()}, {request, replies.sink()}});
  replies.wait_for_all();
  EXPECT_GE(stalled.get_future().get(), std::chrono::milliseconds(50));
}

}  // namespace
}  // namespace warploom
