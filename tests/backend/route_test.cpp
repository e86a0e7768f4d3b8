// `route`, `dispatch`, `combine` and `expert_load`. experts_test.cpp has the products between them.
#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <set>

#include "backend/experts_layer.h"
#include "backend/rig.h"

namespace warploom {
namespace {

constexpr auto kSigmoid = Routing::Scoring::kSigmoid;
constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

void run(Backend& backend, const Step& step) {
  backend.submit(step);
  backend.wait();
}

// A layer without products, so it adds each row times the sum of its weights.
class Echo {
 public:
  Echo(Backend& backend, const RoutingRule& rule, int capacity, int width,
       Rows rows = Rows::kTokens)
      : rule_(rule),
        width_(width),
        layer_(backend, rule, width, {}, Writer::kDispatch, rows),
        logits_(rule.draw_logits(capacity)),
        x_(BackendTest::noise(static_cast<size_t>(capacity) * width, 1)),
        before_(BackendTest::noise(x_.size(), 2, 0.25F)) {}

  const ExpertsLayer& layer() const { return layer_; }
  void reset() const { layer_.write(logits_, x_, before_); }

  // The rest of the residual must be as it was.
  void expect_rows(int rows) const {
    const size_t capacity = x_.size() / width_;
    const std::vector<float> out = layer_.read(static_cast<int>(capacity));
    EXPECT_TRUE(same_bits(rows_of(out, width_, rows, capacity - rows),
                          rows_of(before_, width_, rows, capacity - rows), width_))
        << "after row " << rows;
    if (rows == 0) return;
    ErrorBound bound(BackendTest::rounding());
    for (int row = 0; row < rows; ++row) {
      const std::vector<Choice> choices = choices_of(row);
      const auto before = rows_of(before_, width_, row);
      std::vector<double> expected(before.begin(), before.end());
      for (const Choice& choice : choices) {
        for (int i = 0; i < width_; ++i) expected[i] += choice.weight * rows_of(x_, width_, row)[i];
      }
      bound.add(describe_row(row, choices), rows_of(out, width_, row), expected);
    }
    EXPECT_TRUE(bound.holds()) << rows << " rows";
  }

  int64_t touched_by(int rows) const {
    std::set<int> experts;
    for (int row = 0; row < rows; ++row) {
      for (const Choice& choice : choices_of(row)) experts.insert(choice.expert);
    }
    return std::ssize(experts);
  }

 private:
  std::vector<Choice> choices_of(int row) const {
    return rule_.choose(rows_of(logits_, rule_.shape.experts, row));
  }

  RoutingRule rule_;
  int width_;
  ExpertsLayer layer_;
  std::vector<float> logits_;
  std::vector<float> x_;
  std::vector<float> before_;
};

Step step_with_outputs(int rows, int outputs) {
  Step step = plain_step(rows);
  for (int row = rows - outputs; row < rows; ++row) {
    step.outputs.push_back({.row = row, .position = row});
  }
  return step;
}

// These launch no product.
class DispatchTest : public BackendTest {
 protected:
  static void check(ExpertsShape shape, int width, const std::vector<int>& batches) {
    const int most = std::ranges::max(batches);
    const auto backend = make_experts_backend(shape, most);
    const Echo echo(*backend, {shape, {.scale = 2}}, most, width);
    backend->start(1, [&] { echo.layer().forward(); });
    for (const int rows : batches) {
      echo.reset();
      run(*backend, experts_step(rows));
      echo.expect_rows(rows);
    }
  }
};

TEST_P(DispatchTest, CombinesOneRow) { check({8, 2}, 200, {1}); }
TEST_P(DispatchTest, CombinesOneChoice) { check({8, 1}, 64, {37}); }
TEST_P(DispatchTest, CombinesTheMostChoices) { check({kMaxExperts, kMaxTopK}, 72, {37}); }
TEST_P(DispatchTest, CombinesManyRows) { check({60, 10}, 72, {2003}); }
TEST_P(DispatchTest, CombinesWideRows) { check({256, 8}, 7176, {9}); }

TEST_P(DispatchTest, LeavesTheRowsPastTheStep) { check({16, 4}, 200, {70, 1, 3, 31, 33, 69}); }

TEST_P(DispatchTest, RoutesOutputsAfterTokens) {
  const RoutingRule rule{{32, 4}, {.scale = 2}};
  const auto backend = make_experts_backend(rule.shape, 50);
  const Echo tokens(*backend, rule, 50, 136);
  const Echo outputs(*backend, {rule.shape, {.scoring = kSigmoid}}, 50, 136, Rows::kOutputs);
  backend->start(1, [&] {
    tokens.layer().forward();
    outputs.layer().forward();
  });
  for (const int count : {3, 0, 45, 1}) {
    tokens.reset();
    outputs.reset();
    run(*backend, step_with_outputs(45, count));
    tokens.expect_rows(45);
    outputs.expect_rows(count);
  }
}

TEST_P(DispatchTest, CountsTheExpertsThatItTouches) {
  const RoutingRule rule{{128, 4}};
  const auto backend = make_experts_backend(rule.shape, 50);
  const Echo tokens(*backend, rule, 50, 64);
  const Echo outputs(*backend, rule, 50, 64, Rows::kOutputs);
  backend->start(1, [&] {
    tokens.layer().forward();
    outputs.layer().forward();
  });
  EXPECT_EQ(backend->expert_load().routings, 0);
  ExpertLoad expected;
  for (const auto& [rows, count] : {std::pair{1, 1}, {40, 0}, {17, 5}}) {
    tokens.reset();
    outputs.reset();
    run(*backend, step_with_outputs(rows, count));
    expected.routings += count > 0 ? 2 : 1;
    expected.touched += tokens.touched_by(rows) + outputs.touched_by(count);
    EXPECT_EQ(backend->expert_load().routings, expected.routings) << rows << " rows";
    EXPECT_EQ(backend->expert_load().touched, expected.touched) << rows << " rows";
  }

  backend->submit(step_with_outputs(9, 0));
  backend->submit(step_with_outputs(2, 0));
  backend->wait();
  EXPECT_GT(backend->expert_load().routings, expected.routings);
  backend->wait();
  EXPECT_EQ(backend->expert_load().touched,
            expected.touched + tokens.touched_by(9) + tokens.touched_by(2));
}

// Expert e turns its input into the e-th unit vector, so the residual shows each expert's weight.
class RouteTest : public BackendTest {
 protected:
  static constexpr int kRows = 203;
  static constexpr int kInputs = 64;

  static int width_of(const RoutingRule& rule) { return round_up(rule.shape.experts, 8); }

  static std::vector<float> weights_of(const RoutingRule& rule, const std::vector<float>& logits) {
    const size_t rows = logits.size() / rule.shape.experts;
    const int width = width_of(rule);
    // Each expert's weight is a window on this, which has a single 1.
    std::vector<float> tall(size_t{2} * width * kInputs);
    tall[size_t{1} * width * kInputs] = 1;
    std::vector<LinearSource> experts;
    for (int expert = 0; expert < rule.shape.experts; ++expert) {
      const auto read = [all = source_of(tall, 2 * width, kInputs).read, top = width - expert](
                            int first_row, int count, DType dtype, void* out) {
        all(top + first_row, count, dtype, out);
      };
      experts.push_back({.weight = {width, kInputs, read}});
    }
    const auto backend = make_experts_backend(rule.shape, static_cast<int>(rows));
    const ExpertsLayer layer(*backend, rule, kInputs, {experts});
    backend->start(1, [&] { layer.forward(); });
    layer.write(logits, std::vector(rows * kInputs, 1.0F), std::vector(rows * width, 0.0F));
    run(*backend, experts_step(static_cast<int>(rows)));
    return layer.read(static_cast<int>(rows));
  }

  // Returns the weights. A row whose reference has NaN is left to the caller.
  static std::vector<float> check(const RoutingRule& rule, const std::vector<float>& logits) {
    const int width = width_of(rule);
    std::vector<float> weights = weights_of(rule, logits);
    ErrorBound bound(rounding() + 0x1p-18);  // And FP32's own error in a score.
    for (int row = 0; row < std::ssize(weights) / width; ++row) {
      const std::vector<Choice> choices = rule.choose(rows_of(logits, rule.shape.experts, row));
      if (std::isnan(choices.back().weight)) continue;
      std::vector<double> expected(width);
      for (const Choice& choice : choices) expected[choice.expert] = choice.weight;
      bound.add(describe_row(row, choices), rows_of(weights, width, row), expected);
    }
    EXPECT_TRUE(bound.holds()) << "a column is an expert";
    return weights;
  }

  static void check(const RoutingRule& rule) { check(rule, rule.draw_logits(kRows)); }
};

TEST_P(RouteTest, TakesASoftmax) { check({{64, 6}}); }
TEST_P(RouteTest, RenormalizesTwoOfEight) { check({{8, 2}, {.renormalize = true}}); }
TEST_P(RouteTest, RenormalizesFourOf32) { check({{32, 4}, {.renormalize = true}}); }
TEST_P(RouteTest, RenormalizesEightOf128) { check({{128, 8}, {.renormalize = true}}); }
TEST_P(RouteTest, TakesASigmoid) { check({{60, 5}, {.scoring = kSigmoid, .scale = 0.75F}}); }
TEST_P(RouteTest, ChoosesEveryExpert) { check({{9, 9}}); }
TEST_P(RouteTest, ChoosesTheMostOfTheMost) { check({{kMaxExperts, kMaxTopK}, {.scale = 16}}); }

TEST_P(RouteTest, ChoosesWithTheBiasButWeighsWithout) {
  check({{100, 6}, {.scoring = kSigmoid, .renormalize = true}, noise(100, 5, 0.2F)});
}

TEST_P(RouteTest, OrdersNegativeKeys) {
  std::vector<float> bias = noise(24, 5, 0.2F);
  for (float& value : bias) value -= 3;
  check({{24, 4}, {.scoring = kSigmoid, .groups = {4, 2, true}}, bias});
}

TEST_P(RouteTest, KeepsTheGroupsWithTheBestKey) {
  check({{160, 6}, {.scale = 16, .groups = {8, 3}}});
}

TEST_P(RouteTest, KeepsTheGroupsWithTheTwoBestKeys) {
  check({{256, 8}, {kSigmoid, true, 2.5F, {8, 4, true}}, noise(256, 5, 0.1F)});
}

TEST_P(RouteTest, KeepsGroupsThatHoldNoMoreThanItChooses) {
  check({{96, 6}, {kSigmoid, true, 1, {kMaxExpertGroups, 2, true}}, noise(96, 5, 0.1F)});
}

TEST_P(RouteTest, GivesTiesToTheLowerIndex) {
  for (const ExpertGroups groups : {ExpertGroups{}, {12, 3}, {12, 3, true}}) {
    SCOPED_TRACE(fmt::format("{} groups, by the two best: {}", groups.groups, groups.by_two_best));
    const RoutingRule rule{{72, 8}, {.scoring = kSigmoid, .groups = groups}};
    std::vector<float> logits = noise(size_t{kRows} * 72, 1);
    for (float& logit : logits) logit = std::clamp(std::round(logit), 0.0F, 2.0F);
    std::fill_n(logits.begin(), 72, 0.0F);
    check(rule, logits);
  }
}

TEST_P(RouteTest, TakesASoftmaxBeyondTheRangeOfExp) {
  const RoutingRule rule{{40, 4}};
  std::vector<float> logits = noise(size_t{2} * 40, 1, 4);
  for (size_t i = 0; i < logits.size(); ++i) {
    logits[i] = std::round(logits[i]) + (i < 40 ? 300.0F : -300.0F);
  }
  check(rule, logits);
}

TEST_P(RouteTest, AddsNothingIfEverySigmoidIsZero) {
  const RoutingRule rule{{16, 4}, {.scoring = kSigmoid, .renormalize = true}};
  EXPECT_EQ(weights_of(rule, std::vector(16, -1000.0F)), std::vector(16, 0.0F));
}

TEST_P(RouteTest, RanksNanLowest) {
  const RoutingRule rule{{40, 4}, {.scoring = kSigmoid, .groups = {4, 2, true}}};
  check(rule, rule.draw_logits(kRows, {{0, kNan}, {17, kNan}, {39, kNan}}));
}

TEST_P(RouteTest, KeepsARowOfNanToItself) {
  const RoutingRule rule{{16, 4}, {.renormalize = true}};
  std::vector<float> logits = rule.draw_logits(9);
  std::fill_n(logits.begin() + 16, 16, kNan);
  EXPECT_TRUE(std::isnan(check(rule, logits)[16]));
}

INSTANTIATE_FOR_ALL_TARGETS(DispatchTest);
INSTANTIATE_FOR_ALL_TARGETS(RouteTest);

}  // namespace
}  // namespace warploom
