// Weights that come in INT4 or INT8. Each is a suite, and both have the same cases.
#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <deque>

#include "backend/experts_layer.h"
#include "backend/products.h"
#include "backend/ranks_rig.h"
#include "backend/rig.h"

namespace warploom {
namespace {

constexpr int kWholeRow = 0;
constexpr int kMostRows = 259;
// On both sides of each size at which a back end may change its tiles.
constexpr int kBatches[] = {1, 2, 7, 8, 9, 16, 17, 32, 33, 64, 65, 128, 129, 256, 257};

// How a weight comes, whatever its width.
struct Storage {
  Quantization quantization = Quantization::kInt4;
  int group = kInt4Unit;
  bool reorders = false;
  int spare_units = 0;  // Of places without a column, besides those that complete a unit.

  Form form(int inputs) const {
    if (quantization == Quantization::kInt8) return {quantization, Scaling::kRows};
    const int places = round_up(inputs, kInt4Unit) + spare_units * kInt4Unit;
    return {.quantization = quantization,
            .int4 = {places, group == kWholeRow ? places : group, reorders}};
  }

  std::string describe(const LinearShape& shape) const {
    const Int4Form int4 = form(shape.inputs).int4;
    return fmt::format("{} x {}, {} places in groups of {}{}", shape.outputs, shape.inputs,
                       int4.places, int4.group, reorders ? ", reordered" : "");
  }
};

constexpr Storage kStoredInt8{Quantization::kInt8};
constexpr Storage kReordered{.group = 64, .reorders = true, .spare_units = 1};

bool has_gpu() { return BackendTest::GetParam().cuda; }

// Rows and runs of unlike size, so that a scale in the wrong place shows.
std::vector<float> uneven_inputs(int rows, int cols) {
  std::vector<float> x = BackendTest::noise(static_cast<size_t>(rows) * cols, 3);
  for (size_t i = 0; i < x.size(); ++i) {
    x[i] *= (mix_bits(i / cols * 1000 + i % cols / kInt8Block) % 2 == 0 ? 1.0F : 0.5F) *
            (mix_bits(i / cols) % 2 == 0 ? 2.0F : 1.0F);
  }
  return x;
}

// One layer on one back end, with its inputs.
class DenseTrial {
 public:
  DenseTrial(const Storage& storage, const LinearShape& shape, int rows,
             BackendOptions options = {})
      : trace_(__FILE__, __LINE__, storage.describe(shape)),
        rows_(rows),
        weight_(shape, storage.form(shape.inputs), 1),
        x_(uneven_inputs(rows, shape.inputs)) {
    options.limits = {1, rows_, 1, rows_};
    options.cache = {1, 1, 64};
    options.query_heads = 1;
    options.vocabulary = 64;
    backend_ = BackendTest::make_backend(options);
    LinearSource source = weight_.source();
    source.adaptable_parts = options.adapters.slots;
    linear_ = &backend_->pack(source);
    if (has_gpu()) backend_->pack(weight_.source());  // For the product to look ahead to.
    in_ = backend_->input_for(*linear_,
                              backend_->allocate(Rows::kTokens, shape.inputs, Role::kLinearInput),
                              Writer::kNorm);
    out_ = backend_->allocate(Rows::kTokens, linear_->outputs, shape.role);
    const size_t size = static_cast<size_t>(rows_) * out_.cols;
    before_ = shape.adds ? BackendTest::noise(size, 4) : std::vector(size, std::nanf(""));
    backend_->start(1, [this] { backend_->linear(Rows::kTokens, *linear_, in_, out_); });
  }

  // The last rows, so that a row's place in its tile changes with the batch.
  std::vector<float> run(int rows, AdapterId adapter = kNoAdapter) const {
    poison(*backend_, in_);
    poison(*backend_, out_);
    backend_->write(in_, rows_of(x_, in_.cols, rows_ - rows, rows));
    backend_->write(out_, rows_of(before_, out_.cols, rows_ - rows, rows));
    Step step = plain_step(rows);
    if (adapter != kNoAdapter) step.adapters = {adapter};
    backend_->submit(step);
    backend_->wait();
    return backend_->read(out_, rows);
  }

  std::span<const float> input(int row) const { return rows_of(x_, in_.cols, row); }

  std::vector<double> reference(int row) const {
    std::vector<double> y = weight_.times(weight_.integer_input(input(row)));
    const auto before = rows_of(before_, out_.cols, row);
    for (size_t i = 0; i < y.size() && !std::isnan(before[i]); ++i) y[i] += before[i];
    return y;
  }

  // Holds the largest batch against float64, and every other against the largest.
  void expect_product() const {
    const std::vector<float> all = run(rows_);
    EXPECT_TRUE(all_finite(all, out_.cols));
    ErrorBound errors(BackendTest::rounding());
    for (int row = rows_ - 1; row >= 0; row -= rows_ / 12 + 1) {
      errors.add(fmt::format("row {}", row), rows_of(all, out_.cols, row), reference(row));
    }
    EXPECT_TRUE(errors.holds());
    for (const int rows : kBatches) {
      if (rows >= rows_) break;
      EXPECT_TRUE(same_bits(run(rows), rows_of(all, out_.cols, rows_ - rows, rows), out_.cols))
          << "the last " << rows << " rows of " << rows_;
    }
  }

  void repack(const LinearSource& source) const {
    backend_->repack(*linear_, {&source, 1});
    backend_->end_repacking();
  }

  Backend& backend() const { return *backend_; }
  const Linear& linear() const { return *linear_; }
  const TestLinear& weight() const { return weight_; }

 private:
  testing::ScopedTrace trace_;
  int rows_;
  TestLinear weight_;
  std::vector<float> x_;
  std::vector<float> before_;  // NaN, unless the product adds.
  std::unique_ptr<Backend> backend_;
  const Linear* linear_ = nullptr;
  Matrix in_;
  Matrix out_;
};

// A CPU takes every batch only where a case asks for it.
void check_dense(const Storage& storage, const LinearShape& shape, int rows = 0) {
  DenseTrial(storage, shape, rows > 0 ? rows : has_gpu() ? kMostRows : 19).expect_product();
}

// The experts of `held`, and the reference for all. Each has its own order.
class ExpertsTrial {
 public:
  ExpertsTrial(Backend& backend, const Storage& storage, ExpertsShape experts, Share held,
               const std::vector<LinearShape>& shapes, int rows)
      : trace_(__FILE__, __LINE__, storage.describe(shapes.front())),
        backend_(backend),
        rows_(rows),
        inputs_(shapes.front().inputs),
        outputs_(shapes.back().outputs / (shapes.back().gated ? 2 : 1)),
        // Sigmoids give all choices weights of like size, so that none can hide.
        rule_{experts, {.scoring = Routing::Scoring::kSigmoid, .renormalize = true}},
        logits_(rule_.draw_logits(rows, {{1, -30}})),  // One expert gets no row.
        x_(uneven_inputs(rows, inputs_)),
        before_(BackendTest::noise(static_cast<size_t>(rows) * outputs_, 2, 0.125F)),
        quantizes_(!has_gpu() || storage.quantization == Quantization::kInt8),
        layer_(backend, rule_, inputs_, draw_weights(storage, shapes, held)) {
    backend.start(1, [this] { layer_.forward(); });
  }

  void expect_products() const {
    const std::vector<float> all = run(rows_);
    EXPECT_TRUE(all_finite(all, outputs_));
    ErrorBound errors(bound());
    for (int row = rows_ - 1; row >= 0; row -= rows_ / 24 + 1) {
      const std::vector<Choice> choices = rule_.choose(rows_of(logits_, rule_.shape.experts, row));
      errors.add(describe_row(row, choices), rows_of(all, outputs_, row), reference(row, choices));
    }
    EXPECT_TRUE(errors.holds());
    for (const int rows : kBatches) {
      if (rows >= rows_) break;
      EXPECT_TRUE(same_bits(run(rows), rows_of(all, outputs_, rows_ - rows, rows), outputs_))
          << "the last " << rows << " rows of " << rows_;
    }
  }

  // One expert of the first product becomes `weight`. The others come without any rows.
  void replace(int expert, const TestLinear& weight) {
    weights_[0][expert] = weight;
    std::vector<LinearSource> sources;
    for (const TestLinear& each : weights_[0]) sources.push_back(each.source());
    for (int i = 0; LinearSource& source : sources) {
      if (i++ != expert) source.kept_rows = source.kept_biases = {{0, source.weight.rows}};
    }
    backend_.repack(layer_.product(0), sources);
    backend_.end_repacking();
  }

 private:
  std::vector<std::vector<LinearSource>> draw_weights(const Storage& storage,
                                                      const std::vector<LinearShape>& shapes,
                                                      Share held) {
    std::vector<std::vector<LinearSource>> sources(shapes.size());
    weights_.resize(shapes.size());
    for (size_t i = 0; i < shapes.size(); ++i) {
      for (int expert = 0; expert < rule_.shape.experts; ++expert) {
        weights_[i].emplace_back(shapes[i], storage.form(shapes[i].inputs), 2 * expert + i);
        if (held.contains(expert)) sources[i].push_back(weights_[i].back().source());
      }
    }
    return sources;
  }

  std::vector<float> run(int rows) const {
    const int first = rows_ - rows;
    layer_.write(rows_of(logits_, rule_.shape.experts, first, rows),
                 rows_of(x_, inputs_, first, rows), rows_of(before_, outputs_, first, rows));
    backend_.submit(has_gpu() ? experts_step(rows) : plain_step(rows));
    backend_.wait();
    return layer_.read(rows);
  }

  std::vector<double> reference(int row, const std::vector<Choice>& choices) const {
    const auto before = rows_of(before_, outputs_, row);
    std::vector<double> sum(before.begin(), before.end());
    for (const Choice& choice : choices) {
      std::vector<double> y = weights_[0][choice.expert].integer_input(rows_of(x_, inputs_, row));
      for (const auto& weights : weights_) y = weights[choice.expert].times(y);
      for (int i = 0; i < outputs_; ++i) sum[i] += choice.weight * y[i];
    }
    return sum;
  }

  // Each product and the residual round once. Which code a gated value gets may hang on its last
  // bit, so the reference gives it none. Half a step is 1/254 of the largest value, which is at
  // most 8 times the root mean square of 64, and seldom more of a row.
  double bound() const {
    const double rounding = static_cast<double>(weights_.size() + 1) * BackendTest::rounding();
    return rounding + (weights_.size() > 1 && quantizes_ ? 8.0 / 254 : 0);
  }

  testing::ScopedTrace trace_;
  Backend& backend_;
  int rows_;
  int inputs_;
  int outputs_;
  RoutingRule rule_;
  std::vector<float> logits_;
  std::vector<float> x_;
  std::vector<float> before_;
  std::deque<std::deque<TestLinear>> weights_;  // [product][expert]
  bool quantizes_;                              // Whether a product takes its inputs in 8 bits.
  ExpertsLayer layer_;
};

constexpr ExpertsShape kFewExperts{5, 2};

void check_experts(const Storage& storage, const std::vector<LinearShape>& shapes, int rows,
                   ExpertsShape experts = kFewExperts) {
  const auto backend = make_experts_backend(experts, rows);
  ExpertsTrial(*backend, storage, experts, {0, experts.experts}, shapes, rows).expect_products();
}

std::vector<LinearShape> gated_mlp(int inputs, int width) {
  return {{2 * width, inputs, true, Activation::kSilu, true}, {inputs, width, true}};
}

class Int4Test : public LargeBackendTest {};
class StoredInt8Test : public LargeBackendTest {};

// As TEST_P in both suites. The body is given `storage`: for INT4, in order and then reordered.
#define TEST_EACH_STORAGE(name)                              \
  void test_##name(const Storage& storage);                  \
  TEST_P(Int4Test, name) {                                   \
    test_##name({});                                         \
    test_##name(kReordered);                                 \
  }                                                          \
  TEST_P(StoredInt8Test, name) { test_##name(kStoredInt8); } \
  void test_##name(const Storage& storage)

TEST_P(Int4Test, MultipliesInGroupsOfAnySize) {
  for (const int group : {32, 64, 96, 128, kWholeRow}) {
    for (const int inputs : {32, 96, 160, 576}) check_dense({.group = group}, {40, inputs});
  }
}

// A CPU cuts the longer into slices and pieces, which may begin inside a group.
TEST_P(Int4Test, MultipliesLongRows) {
  for (const int group : {32, 96, 128, kWholeRow}) {
    check_dense({.group = group}, {8, 4096}, has_gpu() ? kMostRows : 3);
  }
  for (const int group : {32, 96, kWholeRow}) check_dense({.group = group}, {40, 16'416}, 17);
}

TEST_P(Int4Test, TakesInputsInItsOrder) {
  check_dense({.reorders = true}, {40, 96});
  check_dense({.group = 96, .reorders = true}, {40, 200});
  check_dense({.group = 128, .reorders = true, .spare_units = 5}, {40, 160});
  check_dense({.group = kWholeRow, .reorders = true, .spare_units = 1}, {40, 8});
}

TEST_P(StoredInt8Test, MultipliesAnyWidth) {
  for (const int inputs : {8, 96, 160, 200, 576}) check_dense(kStoredInt8, {40, inputs});
  check_dense(kStoredInt8, {8, 4096}, has_gpu() ? kMostRows : 3);
}

TEST_EACH_STORAGE(KeepsItsBitsInEveryBatch) { check_dense(storage, {40, 160}, kMostRows); }

TEST_EACH_STORAGE(AddsABiasAndActivates) {
  check_dense(storage, {.outputs = 200, .inputs = 96, .bias = true});
  check_dense(storage, {72, 96, true, Activation::kGeluTanh, false, Role::kLinearInput});
}

TEST_EACH_STORAGE(AddsToTheResidual) {
  check_dense(storage, {.outputs = 136, .inputs = 160, .bias = true, .adds = true});
}

TEST_EACH_STORAGE(GatesOneHalfByTheOther) {
  check_dense(storage, {2 * 168, 96, false, Activation::kSilu, true, Role::kLinearInput});
  check_dense(storage, {2 * 40, 160, true, Activation::kGeluTanh, true, Role::kLinearInput});
}

TEST_EACH_STORAGE(WritesLogitsOfAnyWidth) {
  check_dense(storage, {.outputs = 137, .inputs = 96, .role = Role::kFloat32});
}

// Wide enough that a GPU picks each of its tiles, and gives some blocks several.
TEST_EACH_STORAGE(KeepsItsBitsAcrossTileShapes) {
  if (!has_gpu()) return check_dense(storage, {520, 1120}, 3);  // Several tasks pack it.
  Storage usual = storage;
  usual.group = 128;
  check_dense(usual, {.outputs = 4096, .inputs = 4096, .adds = true}, 700);
  check_dense(storage, {6152, 576}, 1300);
  check_dense(usual, {256, 14336});
  check_dense(usual, {2 * 14336, 384, false, Activation::kSilu, true, Role::kLinearInput});
  check_dense(storage, {.outputs = 50257, .inputs = 160, .role = Role::kFloat32}, 130);
}

// `source`, with other values in the rows of `kept`.
LinearSource spoiled_in(LinearSource source, const std::vector<Share>& kept) {
  const auto spoil = [kept](int first, int rows, int per_row, float* scales) {
    for (int i = 0; i < rows * per_row; ++i) {
      for (const Share share : kept) scales[i] *= share.contains(first + i / per_row) ? 2 : 1;
    }
  };
  MatrixSource& weight = source.weight;
  if (weight.int4.read) {
    weight.int4.read = [spoil, int4 = weight.int4](int first, int rows, uint8_t* codes,
                                                   float* scales, uint8_t* zeros) {
      int4.read(first, rows, codes, scales, zeros);
      spoil(first, rows, int4.form.groups(), scales);
    };
  } else {
    weight.read_int8 = [spoil, read = weight.read_int8](int first, int rows, int8_t* codes,
                                                        float* scales) {
      read(first, rows, codes, scales);
      spoil(first, rows, 1, scales);
    };
  }
  return source;
}

// Another weight, in another order, gives way to the first in two parts.
void check_repacking(const Storage& storage, const LinearShape& shape,
                     const std::vector<Share>& part, const std::vector<Share>& rest) {
  const DenseTrial trial(storage, shape, 9);
  const std::vector<float> first = trial.run(9);
  const TestLinear other(shape, storage.form(shape.inputs), 7);
  trial.repack(other.source());
  EXPECT_FALSE(same_bits(trial.run(9), first));
  for (const std::vector<Share>& kept : {part, rest}) {
    LinearSource source = spoiled_in(trial.weight().source(), kept);
    source.kept_rows = kept;
    trial.repack(source);
  }
  EXPECT_TRUE(same_bits(trial.run(9), first, trial.linear().outputs));
}

TEST_EACH_STORAGE(RepacksSomeRows) {
  check_repacking(storage, {200, 160, true}, {{0, 24}, {104, 40}}, {{24, 80}, {144, 56}});
  check_repacking(storage, {2 * 72, 96, false, Activation::kSilu, true, Role::kLinearInput},
                  {{0, 72}}, {{72, 72}});
}

TEST_EACH_STORAGE(WakesWithItsBits) {
  const DenseTrial trial(storage, {72, 160, true}, 9, {.can_release = true});
  const std::vector<float> first = trial.run(9);
  for (const bool keeps_weights : {true, false}) {
    trial.backend().release(MemoryTag::kWeights, keeps_weights);
    trial.backend().release(MemoryTag::kKvCache, false);
    trial.backend().restore({MemoryTag::kWeights, MemoryTag::kKvCache});
    if (!keeps_weights) trial.repack(trial.weight().source());
    EXPECT_TRUE(same_bits(trial.run(9), first, 72));
  }
}

// An adapter reads the inputs as they are, in the order of their columns.
TEST_EACH_STORAGE(TakesAnAdapter) {
  constexpr int kRank = 16;
  constexpr int kRows = 9;
  const LinearShape shape{128, 160};
  const DenseTrial trial(storage, shape, kRows, {.adapters = {1, kRank}});
  const TestLinear down({kRank, shape.inputs}, {}, 2);
  const TestLinear up({shape.outputs, kRank}, {}, 3);
  const LinearChange change{&trial.linear(), [&] {
                              return LowRank{down.source().weight,
                                             up.source().weight,
                                             {{{0, shape.outputs}, {0, kRank}}}};
                            }};
  trial.backend().adapt(1, {&change, 1});
  const std::vector<float> actual = trial.run(kRows, 1);
  // It also rounds between the adapter's two products. A GPU holds their result in BF16 whatever
  // the dtype, as cuda/kernels/low_rank.h says.
  ErrorBound errors(BackendTest::rounding() + (has_gpu() ? 0x1p-8 : BackendTest::rounding()));
  for (int row = 0; row < kRows; ++row) {
    const auto x = trial.input(row);
    std::vector<double> expected = up.times(down.times({x.begin(), x.end()}));
    for (size_t i = 0; const double value : trial.reference(row)) expected[i++] += value;
    errors.add(fmt::format("row {}", row), rows_of(actual, shape.outputs, row), expected);
  }
  EXPECT_TRUE(errors.holds());
}

TEST_EACH_STORAGE(MultipliesExperts) {
  check_experts(storage, {{40, 96, true}}, kMostRows, {3, 2});
  check_experts(storage, gated_mlp(96, 160), has_gpu() ? kMostRows : 19);
  if (!has_gpu()) return;
  Storage usual = storage;
  usual.group = 128;
  check_experts(usual, {{2 * 768, 2048, false, Activation::kSilu, true}}, 700, {16, 4});
  check_experts(usual, {{2056, 768}}, 700, {16, 4});
  check_experts(storage, gated_mlp(576, 96), kMostRows, {128, 8});
}

TEST_EACH_STORAGE(RepacksOneExpert) {
  const LinearShape shape{40, 96, true};
  const auto backend = make_experts_backend(kFewExperts, 19);
  ExpertsTrial trial(*backend, storage, kFewExperts, {0, kFewExperts.experts}, {shape}, 19);
  trial.replace(3, TestLinear(shape, storage.form(shape.inputs), 99));
  trial.expect_products();
}

class IntegerRanksTest : public RanksTest {};

TEST_P(IntegerRanksTest, SendsRowsToTheExpertsOfAnotherRank) {
  for (const Storage& storage : {Storage{}, kReordered, kStoredInt8}) {
    on_ranks({2, 1, 1, true}, 7, kFewExperts, 0, [&](const Member& own) {
      const Share held = share_of(kFewExperts.experts, 2, own.index);
      ExpertsTrial(*own.backend, storage, kFewExperts, held, {{40, 96}}, 7).expect_products();
    });
  }
}

INSTANTIATE_FOR_ALL_TARGETS(Int4Test);
INSTANTIATE_FOR_ALL_TARGETS(StoredInt8Test);
INSTANTIATE_FOR_THE_CPU(IntegerRanksTest);

}  // namespace
}  // namespace warploom
