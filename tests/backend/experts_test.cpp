// Products over routed rows. Each way of holding weights is a suite, and all have the same cases.
#include <algorithm>
#include <cmath>
#include <deque>
#include <utility>

#include "backend/codes.h"
#include "backend/experts_layer.h"
#include "backend/products.h"
#include "backend/rig.h"
#include "base/error.h"

namespace warploom {
namespace {

constexpr Form kPlain{.writer = Writer::kDispatch};
constexpr Form kFloat8Rows{Quantization::kFloat8, Scaling::kRows, Writer::kDispatch};
constexpr Form kFloat8Blocks{Quantization::kFloat8, Scaling::kBlocks, Writer::kDispatch};
constexpr Form kMx{Quantization::kMxFloat4, Scaling::kNone, Writer::kDispatch};
constexpr Form kInt8{Quantization::kInt8, Scaling::kNone, Writer::kDispatch};

struct Load {
  ExpertsShape shape;
  int rows;
  std::vector<std::pair<int, float>> fixed_logits;
};

// Widths grow to the next that the form allows.
struct Expert {
  int inputs = 200;
  int outputs = 328;  // After gating.
  bool bias = false;
  Activation gate = Activation::kNone;
  bool narrows = false;  // A second product leads back to the width of the inputs.
};

constexpr Expert kSmall{.inputs = 72, .outputs = 136};
constexpr Expert kMlp{200, 168, true, Activation::kSilu, true};

std::vector<LinearShape> shapes_of(const Expert& expert, const Form& form) {
  const bool mx = form.quantization == Quantization::kMxFloat4;
  const int inputs = round_up(expert.inputs, mx ? kMxBlock : 8);
  if (expert.gate == Activation::kNone) return {{expert.outputs, inputs, expert.bias}};
  const int width = round_up(expert.outputs, mx || form.stored == Scaling::kBlocks ? 32 : 8);
  std::vector<LinearShape> shapes{{2 * width, inputs, expert.bias, expert.gate, true}};
  if (expert.narrows) shapes.push_back({inputs, width, expert.bias});
  return shapes;
}

// One layer on one back end, with its inputs and its reference.
class Trial {
 public:
  Trial(const Form& form, const Load& load, const Expert& expert)
      : form_(form),
        rows_(load.rows),
        // Sigmoids give all choices weights of like size, so that none can hide.
        rule_{load.shape, {.scoring = Routing::Scoring::kSigmoid, .renormalize = true}},
        shapes_(shapes_of(expert, form)),
        inputs_(shapes_.front().inputs),
        outputs_(shapes_.back().outputs / (shapes_.back().gated ? 2 : 1)),
        logits_(rule_.draw_logits(rows_, load.fixed_logits)),
        x_(BackendTest::noise(static_cast<size_t>(rows_) * inputs_, 1,
                              expert.gate == Activation::kClampedSwiglu ? 4 : 1)),
        before_(BackendTest::noise(static_cast<size_t>(rows_) * outputs_, 2, 0.125F)),
        backend_(make_experts_backend(load.shape, rows_)),
        layer_(*backend_, rule_, inputs_, draw_weights(), form.writer) {
    // Rows and blocks of unlike size, so that a scale in the wrong place shows.
    for (size_t i = 0; i < x_.size(); ++i) {
      if (mix_bits(i / inputs_ * 1000 + i % inputs_ / kFloat8Block) % 2 == 0) x_[i] *= 2;
    }
    backend_->start(1, [this] { layer_.forward(); });
    all_ = run_last(rows_);
  }

  void expect_reference() const {
    EXPECT_TRUE(all_finite(all_, outputs_));
    const double work = 1.0 * rows_ * rule_.shape.top_k * expert_size();
    const int stride = static_cast<int>(work / BackendTest::reference_budget()) + 1;
    ErrorBound errors(bound());
    for (int row = rows_ - 1; row >= 0; row -= stride) {
      const std::vector<Choice> choices = rule_.choose(rows_of(logits_, rule_.shape.experts, row));
      errors.add(describe_row(row, choices), rows_of(all_, outputs_, row), reference(row, choices));
    }
    EXPECT_TRUE(errors.holds());
  }

  // Runs the last rows alone, so that a row's place among its expert's changes with the batch.
  void expect_same_bits() const {
    for (const int rows : {1, 2, 8, 13, 32, 33, 100, 250, 500, rows_}) {
      if (rows > rows_) continue;
      EXPECT_TRUE(same_bits(run_last(rows), rows_of(all_, outputs_, rows_ - rows, rows), outputs_))
          << "the last " << rows << " rows of " << rows_;
    }
  }

 private:
  int expert_size() const {
    int size = 0;
    for (const LinearShape& shape : shapes_) size += shape.outputs * shape.inputs;
    return size;
  }

  // Large experts repeat, with an odd period.
  std::vector<std::vector<LinearSource>> draw_weights() {
    const int period = std::max(3, (1 << 23) / expert_size()) | 1;
    std::vector<std::vector<LinearSource>> sources(shapes_.size());
    weights_.resize(shapes_.size());
    for (size_t product = 0; product < shapes_.size(); ++product) {
      for (int expert = 0; expert < rule_.shape.experts; ++expert) {
        std::deque<TestLinear>& weights = weights_[product];
        if (expert < period) weights.emplace_back(shapes_[product], form_, 2 * expert + product);
        sources[product].push_back(weights[expert % period].source());
      }
    }
    return sources;
  }

  std::vector<float> run_last(int rows) const {
    const int first = rows_ - rows;
    layer_.write(rows_of(logits_, rule_.shape.experts, first, rows),
                 rows_of(x_, inputs_, first, rows), rows_of(before_, outputs_, first, rows));
    backend_->submit(experts_step(rows));
    backend_->wait();
    return layer_.read(rows);
  }

  std::vector<double> reference(int row, const std::vector<Choice>& choices) const {
    const Codes& codes = layer_.input_of(0).codes;
    const std::vector<float> held =
        quantized(rows_of(x_, inputs_, row), inputs_, run_of(codes, inputs_), codes.quantization);
    const auto before = rows_of(before_, outputs_, row);
    std::vector<double> sum(before.begin(), before.end());
    for (const Choice& choice : choices) {
      std::vector<double> y(held.begin(), held.end());
      for (const auto& weights : weights_) y = weights[choice.expert % weights.size()].times(y);
      for (int i = 0; i < outputs_; ++i) sum[i] += choice.weight * y[i];
    }
    return sum;
  }

  double bound() const {
    double bound = BackendTest::rounding();  // Of the residual.
    for (size_t i = 0; i < shapes_.size(); ++i) {
      const double cut = truncation(layer_.input_of(i));
      // After a product that is cut, a GPU also finds the sigmoid to only 11 bits.
      bound += BackendTest::rounding() + (shapes_[i].gated && cut > 0 ? 2 * cut + 0x1p-11 : cut);
    }
    // Which code a gated value gets may hang on its last bit, so the reference gives it none. Half
    // a step is 2^-4 of a value in FP8. In INT8 it is 1/254 of the largest of 64, which is at most
    // 8 times their root mean square.
    const Quantization between = layer_.input_of(1).codes.quantization;
    if (between == Quantization::kNone) return bound;
    return bound + (between == Quantization::kFloat8 ? 0x1p-4 : 8.0 / 254);
  }

  Form form_;
  int rows_;
  RoutingRule rule_;
  std::vector<LinearShape> shapes_;
  int inputs_;
  int outputs_;
  std::vector<float> logits_;
  std::vector<float> x_;
  std::vector<float> before_;
  std::deque<std::deque<TestLinear>> weights_;  // [product][expert, within the period]
  std::unique_ptr<Backend> backend_;
  ExpertsLayer layer_;
  std::vector<float> all_;
};

bool on_a_gpu() { return BackendTest::GetParam().cuda; }

void check(const Form& form, const Load& load, const Expert& expert = {}) {
  Trial(form, load, expert).expect_reference();
}

void check_with_bits(const Form& form, const Load& load, const Expert& expert) {
  const Trial trial(form, load, expert);
  trial.expect_reference();
  trial.expect_same_bits();
}

// Many rows take a CPU long, and narrow experts show it as much.
Expert for_many_rows() { return on_a_gpu() ? Expert{} : kSmall; }

class PlainExpertsTest : public LargeBackendTest {};
class Fp8RowsExpertsTest : public LargeBackendTest {};
class Fp8BlocksExpertsTest : public LargeBackendTest {};
class MxExpertsTest : public LargeBackendTest {};
class Int8ExpertsTest : public LargeBackendTest {};

// As TEST_P in each of those suites. The body is given `form`.
#define TEST_EACH_FORM(name)                                         \
  void test_##name(const Form& form);                                \
  TEST_P(PlainExpertsTest, name) { test_##name(kPlain); }            \
  TEST_P(Fp8RowsExpertsTest, name) { test_##name(kFloat8Rows); }     \
  TEST_P(Fp8BlocksExpertsTest, name) { test_##name(kFloat8Blocks); } \
  TEST_P(MxExpertsTest, name) { test_##name(kMx); }                  \
  TEST_P(Int8ExpertsTest, name) { test_##name(kInt8); }              \
  void test_##name(const Form& form)

// One product.

TEST_EACH_FORM(MultipliesWholeTiles) { check(form, {{8, 1}, 40}, {256, 256}); }
TEST_EACH_FORM(MultipliesOneRow) { check(form, {{8, 2}, 1}); }
TEST_EACH_FORM(Multiplies1RowEach) { check(form, {{64, 4}, 16}); }
TEST_EACH_FORM(Multiplies8RowsEach) { check(form, {{32, 4}, 64}); }
TEST_EACH_FORM(Multiplies14RowsEach) { check(form, {{8, 2}, 56}); }
TEST_EACH_FORM(Multiplies30RowsEach) { check(form, {{16, 2}, 240}); }
TEST_EACH_FORM(Multiplies64RowsEach) { check(form, {{16, 4}, 256}); }
TEST_EACH_FORM(Multiplies300RowsEach) { check(form, {{8, 2}, 1200}, for_many_rows()); }
TEST_EACH_FORM(Multiplies1250RowsEach) { check(form, {{8, 5}, 2001}, for_many_rows()); }
TEST_EACH_FORM(MultipliesBy256Experts) { check(form, {{256, 8}, 101}, kSmall); }
TEST_EACH_FORM(MultipliesLongRows) { check(form, {{8, 2}, 9}, {8328, 40}); }

TEST_EACH_FORM(SkipsStarvedExperts) {
  check(form, {{12, 2}, 100, {{0, -20}, {5, -20}, {6, -20}, {11, -20}}});
}

TEST_EACH_FORM(GivesOneExpertEveryRow) { check(form, {{128, 2}, 701, {{77, 20}}}, kSmall); }

TEST_EACH_FORM(GivesEveryRowToTheLastExpertAlone) {
  check(form, {{16, 1}, 257, {{15, 20}}}, kSmall);
}

TEST_EACH_FORM(AddsEachExpertsBias) { check(form, {{8, 2}, 70}, {.bias = true}); }
TEST_EACH_FORM(GatesFewRows) { check(form, {{8, 2}, 20}, {200, 168, false, Activation::kSilu}); }
TEST_EACH_FORM(GatesManyRows) { check(form, {{8, 2}, 700}, {72, 168, true, Activation::kSilu}); }

TEST_EACH_FORM(ClampsItsSwiglu) {
  check(form, {{8, 2}, 70}, {200, 168, true, Activation::kClampedSwiglu});
}

TEST_EACH_FORM(KeepsTheBitsOfAProduct) {
  Trial(form, {{8, 5}, on_a_gpu() ? 2000 : 250}, for_many_rows()).expect_same_bits();
}

// Under another writer's name, `dispatch` scales by blocks, as a gated product would.
TEST_P(Fp8RowsExpertsTest, MultipliesInputsThatAreScaledByBlocks) {
  constexpr Form kForm{Quantization::kFloat8, Scaling::kRows, Writer::kLinear};
  check_with_bits(kForm, {{8, 5}, on_a_gpu() ? 2000 : 40}, {.bias = true});
}

TEST_P(Fp8RowsExpertsTest, QuantizesWeightsAsItLoadsThem) {
  constexpr Form kForm{Quantization::kFloat8, Scaling::kNone, Writer::kDispatch};
  check(kForm, {{8, 2}, 70});
  check(kForm, {{8, 2}, 70}, {200, 168, true, Activation::kSilu});
}

// Two products.

TEST_EACH_FORM(RunsAnMlpOnOneRow) { check(form, {{8, 2}, 1}, kMlp); }
TEST_EACH_FORM(RunsAnMlpOn8RowsEach) { check(form, {{16, 4}, 32}, kMlp); }
TEST_EACH_FORM(RunsAnMlpOnManyRows) { check(form, {{8, 2}, on_a_gpu() ? 600 : 150}, kMlp); }

TEST_EACH_FORM(KeepsTheBitsOfAnMlp) {
  Trial(form, {{8, 5}, on_a_gpu() ? 2000 : 33}, kMlp).expect_same_bits();
}

// Wide enough that a GPU picks each of its tiles, and gives each block several.
TEST_EACH_FORM(RunsAWideMlp) {
  if (on_a_gpu()) {
    check_with_bits(form, {{32, 4}, 1100}, {2048, 768, false, Activation::kSilu, true});
  } else {
    check_with_bits(form, {{8, 2}, 3}, {1096, 40, false, Activation::kSilu, true});
  }
}

TEST_P(MxExpertsTest, RunsTheMlpOfGptOss) {
  const int width = on_a_gpu() ? 2880 : 96;
  check_with_bits(kMx, {{32, 4}, on_a_gpu() ? 600 : 40},
                  {width, width, true, Activation::kClampedSwiglu, true});
}

// As the decoder runs shared experts: between the dispatch and the experts' own products.
TEST_P(PlainExpertsTest, LetsAnotherProductComeBetween) {
  constexpr int kRows = 19;
  const RoutingRule rule{{8, 2}};
  const TestLinear weight({.outputs = 136, .inputs = 72}, {}, 1);
  const auto backend = make_experts_backend(rule.shape, kRows);
  const ExpertsLayer layer(*backend, rule, 72, {std::vector(8, weight.source())});
  const Linear& other = backend->pack(weight.source());
  const Matrix in = backend->allocate(Rows::kTokens, 72, Role::kLinearInput);
  const Matrix out = backend->allocate(Rows::kTokens, 136, Role::kHidden);
  backend->start(1, [&] {
    layer.dispatch();
    backend->linear(Rows::kTokens, other, in, out);
    layer.finish();
  });
  const std::vector<float> logits = rule.draw_logits(kRows);
  const std::vector<float> x = noise(size_t{kRows} * 72, 1);
  backend->write(in, noise(x.size(), 2));
  layer.write(logits, x, std::vector(size_t{kRows} * 136, 0.0F));
  backend->submit(experts_step(kRows));
  backend->wait();

  const std::vector<float> results = layer.read(kRows);
  ErrorBound bound(2 * rounding());
  for (int row = 0; row < kRows; ++row) {
    const std::vector<Choice> choices = rule.choose(rows_of(logits, 8, row));
    const auto own = rows_of(x, 72, row);
    std::vector<double> expected = weight.times({own.begin(), own.end()});
    for (double& value : expected) value *= choices[0].weight + choices[1].weight;
    bound.add(describe_row(row, choices), rows_of(results, 136, row), expected);
  }
  EXPECT_TRUE(bound.holds());
}

TEST_P(PlainExpertsTest, RefusesAShapeThatItCannotRoute) {
  EXPECT_THROW(make_experts_backend({kMaxExperts + 1, 2}, 1), InputError);
  EXPECT_THROW(make_experts_backend({64, kMaxTopK + 1}, 1), InputError);
  EXPECT_THROW(make_experts_backend({4, 5}, 1), InputError);
}

// A GPU's free memory also depends on other programs.
class CpuExpertsTest : public BackendTest {};

TEST_P(CpuExpertsTest, HoldsMxfp4InFourBits) {
  const TestLinear weight({.outputs = 256, .inputs = 512}, kMx, 1);
  const auto backend = make_experts_backend({8, 2}, 1);
  const size_t before = backend->free_bytes();
  backend->pack_experts(std::vector(8, weight.source()));
  EXPECT_EQ(before - backend->free_bytes(), 8 * 256 * (512 / 2 + 512 / kMxBlock));
}

INSTANTIATE_FOR_ALL_TARGETS(PlainExpertsTest);
INSTANTIATE_FOR_ALL_TARGETS(Fp8RowsExpertsTest);
INSTANTIATE_FOR_ALL_TARGETS(Fp8BlocksExpertsTest);
INSTANTIATE_FOR_ALL_TARGETS(MxExpertsTest);
INSTANTIATE_FOR_THE_CPU(Int8ExpertsTest);
INSTANTIATE_FOR_THE_CPU(CpuExpertsTest);

}  // namespace
}  // namespace warploom
