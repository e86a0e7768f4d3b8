// A request's life on a real back end.
#include <algorithm>
#include <future>

#include "base/error.h"
#include "cuda/cuda_backend.h"
#include "cuda/devices.h"
#include "engine/rig.h"
#include "scheduler/fake_constraint.h"

namespace warploom {
namespace {

constexpr TokenId kConfigEos = 2;

class Requests : public testing::TestWithParam<Device> {
 protected:
  void SetUp() override { skip_unless_present(GetParam()); }

  EngineOptions options() const { return folder_.options(GetParam()); }

  static Request seeded(int max_tokens) {
    return {.prompt = random_tokens(70, 1, Shape().vocabulary),
            .max_tokens = max_tokens,
            .sampling = {.seed = 5, .top_logprobs = 1},
            .ignore_eos = true};
  }

  static Request forced_to(TokenId token) {
    return {.prompt = {10}, .max_tokens = 3, .logit_bias = {{token, 100}}};
  }

 private:
  ModelFolder folder_{Shape()};
};

TEST(Memory, NothingIsAllocatedAfterStartUpOn_cuda) {
  if (const auto reason = cuda_unavailable()) GTEST_SKIP() << *reason;
  // An idle back end that may take the whole GPU sees what everything else takes.
  const auto gauge = make_cuda_backend({.dtype = DType::kFloat16,
                                        .limits = {1, 1, 1, 1},
                                        .cache = {1, 1, 64},
                                        .query_heads = 1,
                                        .vocabulary = 1});
  const ModelFolder folder{Shape()};
  Engine engine(folder.options(Device::kCuda));
  const size_t free_bytes = gauge->free_bytes();

  std::vector<Request> requests;
  for (int length = 1; length < 1000; length += length / 4 + 1) {
    requests.push_back({.prompt = random_tokens(length, length, Shape().vocabulary),
                        .max_tokens = 5,
                        .sampling = {.top_p = 0.9F, .presence_penalty = 1, .top_logprobs = 3},
                        .prompt_logprobs = length % 2 == 0,
                        .min_tokens = length % 3});
    run_alone(engine, requests.back());
  }
  run_together(engine, requests);
  EXPECT_EQ(gauge->free_bytes(), free_bytes) << "or another process is using this GPU";
}

TEST_P(Requests, StopAtAStopToken) {
  Engine engine(options());
  Request request = seeded(20);
  std::vector<TokenId> expected = run_alone(engine, request).tokens();
  request.stop_tokens = {expected.at(9)};
  expected.erase(std::ranges::find(expected, request.stop_tokens[0]) + 1, expected.end());

  const Reply reply = run_alone(engine, request);
  EXPECT_EQ(reply.tokens(), expected);
  EXPECT_EQ(reply.finish, FinishReason::kStop);
  EXPECT_EQ(engine.stats().pages_in_use, 0);
}

TEST_P(Requests, StopAtTheEndTokensOfTheConfigAndTheTokenizerUnlessToldNotTo) {
  EngineOptions with_tokenizer = options();
  with_tokenizer.correct_end_tokens = [](std::vector<TokenId>& tokens) { tokens.push_back(30); };
  Engine engine(with_tokenizer);
  for (const TokenId end : {kConfigEos, 30}) {
    Request request = forced_to(end);
    EXPECT_EQ(run_alone(engine, request).tokens(), std::vector{end});
    request.ignore_eos = true;
    EXPECT_EQ(run_alone(engine, request).tokens(), std::vector(3, end));
  }
}

TEST_P(Requests, FillTheContextWithoutMaxTokens) {
  EngineOptions short_context = options();
  short_context.max_model_len = 100;
  Engine engine(short_context);
  Request request = seeded(0);
  request.max_tokens.reset();
  const Reply reply = run_alone(engine, request);
  EXPECT_EQ(reply.generated.size(), 30);
  EXPECT_EQ(reply.finish, FinishReason::kLength);
}

TEST_P(Requests, ScoreAsAPromptWhatTheyGenerated) {
  Engine engine(options());
  Request request = seeded(10);
  const Reply generated = run_alone(engine, request);
  for (const TokenId token : generated.tokens()) request.prompt.push_back(token);
  request.max_tokens = 0;
  request.prompt_logprobs = true;

  const Reply scored = run_alone(engine, request);
  ASSERT_EQ(scored.prompt.size(), 79);
  EXPECT_EQ(std::vector(scored.prompt.begin() + 69, scored.prompt.end()), generated.generated);
  EXPECT_TRUE(scored.generated.empty());
}

TEST_P(Requests, AreCancelledWithoutHarmToANeighbour) {
  Engine engine(options());
  const Reply alone = run_alone(engine, seeded(40));

  Replies replies;
  const EventSink record = replies.sink();
  // From the sink, as no other thread is sure to be in time.
  std::promise<RequestId> id;
  const auto cancel_at_once = [&engine, record, known = id.get_future().share()](Event event) {
    engine.cancel(known.get());
    record(std::move(event));
  };
  id.set_value(engine.submit({{seeded(900), cancel_at_once}, {seeded(40), replies.sink()}})[0]);

  const std::vector<Reply> finished = replies.wait_for_all();
  EXPECT_EQ(finished[0].finish, FinishReason::kCancelled);
  EXPECT_EQ(finished[0].generated.size(), 1);
  expect_same_bits(finished[1], alone);
  EXPECT_EQ(engine.stats().pages_in_use, 0);
}

TEST_P(Requests, ThatAreBadQueueNothingAndLeaveOthersAlone) {
  Engine engine(options());
  const Reply alone = run_alone(engine, seeded(100));

  Replies replies;
  engine.submit(seeded(100), replies.sink());
  const auto never = [](const Event&) { ADD_FAILURE() << "a refused request ran"; };
  EXPECT_THROW(engine.submit({{seeded(1), never}, {{.prompt = {Shape().vocabulary}}, never}}),
               FieldError);
  EXPECT_THROW(engine.submit(seeded(1000), never), FieldError);
  expect_same_bits(replies.wait_for_all()[0], alone);
}

TEST_P(Requests, FollowAConstraintAndEndWhenItIsComplete) {
  Engine engine(options());
  Request request = seeded(50);  // With ignore_eos.
  request.constraint = fake_constraint(
      [](const auto& reply, TokenId next) { return reply.size() < 20 && in_chain(reply, next); },
      20);
  const Reply reply = run_alone(engine, request);
  EXPECT_EQ(reply.finish, FinishReason::kStop);
  const std::vector<TokenId> tokens = reply.tokens();
  ASSERT_EQ(tokens.size(), 21);
  EXPECT_EQ(tokens.back(), kConfigEos);
  for (int i = 0; i < 20; ++i)
    EXPECT_TRUE(in_chain({tokens.begin(), tokens.begin() + i}, tokens[i]));

  // Logprobs and ranks are those of the same tokens in a prompt, where nothing is masked.
  Request scoring = seeded(0);
  scoring.prompt_logprobs = true;
  scoring.prompt.insert(scoring.prompt.end(), tokens.begin(), tokens.end());
  const std::vector<ScoredToken> scores = run_alone(engine, scoring).prompt;
  EXPECT_EQ(std::vector(scores.end() - 21, scores.end()), reply.generated);
  for (const ScoredToken& scored : scores) {
    EXPECT_GE(scored.rank, 1);
    EXPECT_EQ(scored.rank == 1, scored.token == scored.top.at(0).token);
  }
}

TEST_P(Requests, ObeyMinTokensAndListsOfTokens) {
  Engine engine(options());
  Request request = forced_to(kConfigEos);
  request.max_tokens = 9;
  request.min_tokens = 3;
  request.logit_bias.insert(request.logit_bias.end(), {{40, 60}, {41, 30}, {42, 90}});
  request.allowed_tokens = {kConfigEos, 40, 41};
  request.banned_sequences = {{40, 40}};
  EXPECT_EQ(run_alone(engine, request).tokens(), (std::vector{40, 41, 40, kConfigEos}));
}

TEST_P(Requests, AConstraintThatFailsEndsOnlyItsOwn) {
  Engine engine(options());
  std::vector<Request> requests(3, seeded(30));
  requests[0].constraint =
      fake_constraint([](const auto& reply, TokenId) { return reply.size() < 5; });
  requests[1].constraint = fake_constraint([](const auto& reply, TokenId) {
    if (reply.size() == 5) throw Error("too complex");
    return true;
  });
  const std::vector<Reply> replies = run_together(engine, requests);
  for (int i = 0; i < 2; ++i) {
    EXPECT_EQ(replies[i].finish, FinishReason::kError);
    EXPECT_TRUE(replies[i].request_at_fault);
    EXPECT_EQ(replies[i].generated.size(), 5);
  }
  EXPECT_TRUE(replies[0].error.ends_with("allow no token")) << replies[0].error;
  EXPECT_TRUE(replies[1].error.ends_with("too complex")) << replies[1].error;
  expect_same_bits(replies[2], run_alone(engine, seeded(30)));
  EXPECT_EQ(engine.stats().pages_in_use, 0);
}

INSTANTIATE_TEST_SUITE_P(On, Requests, testing::Values(Device::kCpu, Device::kCuda),
                         [](const auto& tested) {
                           return tested.param == Device::kCpu ? "cpu" : "cuda";
                         });

}  // namespace
}  // namespace warploom
