// The operations that work on a row at a time: embedding, gathering and norms.
#include <cmath>

#include "backend/codes.h"
#include "backend/rig.h"

namespace warploom {
namespace {

constexpr int kRows = 19;
constexpr float kEpsilon = 1e-2F;  // Large enough to show.

std::vector<double> sum_of(std::span<const float> a, std::span<const float> b) {
  std::vector<double> sum(a.begin(), a.end());
  for (size_t i = 0; i < b.size(); ++i) sum[i] += b[i];
  return sum;
}

std::vector<double> normalize(std::vector<double> x, Norm::Kind kind,
                              const std::vector<float>& weight, const std::vector<float>& bias) {
  const auto count = static_cast<double>(x.size());
  double mean = 0;
  double variance = 0;
  if (kind == Norm::Kind::kLayer) {
    for (const double value : x) mean += value / count;
  }
  for (const double value : x) variance += (value - mean) * (value - mean) / count;
  for (size_t i = 0; i < x.size(); ++i) {
    x[i] = (x[i] - mean) / std::sqrt(variance + kEpsilon) * weight[i];
    if (!bias.empty()) x[i] += bias[i];
  }
  return x;
}

class NormTest : public BackendTest {
 protected:
  static void check(Norm::Kind kind, int width, Rows rows) {
    SCOPED_TRACE(testing::Message() << "width " << width);
    const auto backend = make_backend({1, kRows, 3, kRows});
    const std::vector<float> weight = noise(width, 1);
    const std::vector<float> bias = noise(kind == Norm::Kind::kLayer ? width : 0, 2);
    const std::vector<float> stream = noise(static_cast<size_t>(kRows) * width, 3);
    const Norm norm{kind, kEpsilon, backend->pack_floats(weight),
                    bias.empty() ? nullptr : backend->pack_floats(bias)};
    const Matrix residual = backend->allocate(Rows::kTokens, width, Role::kHidden);
    const Matrix gathered = backend->allocate(Rows::kOutputs, width, Role::kHidden);
    const Matrix out = backend->allocate(rows, width, Role::kLinearInput);
    backend->start(1, [&] {
      backend->gather(residual, gathered);
      backend->normalize(rows, norm, rows == Rows::kTokens ? residual : gathered, out);
    });
    backend->write(residual, stream);
    poison(*backend, out);

    Step step = plain_step(kRows);
    for (const int row : {2, 3, 18}) step.outputs.push_back({.row = row, .position = row});
    backend->submit(step);
    backend->wait();

    const int count = rows == Rows::kTokens ? kRows : 3;
    const std::vector<float> normed = backend->read(out, count);
    for (int i = 0; i < count; ++i) {
      const auto in = rows_of(stream, width, rows == Rows::kTokens ? i : step.outputs[i].row);
      EXPECT_LT(relative_error(rows_of(normed, width, i),
                               normalize({in.begin(), in.end()}, kind, weight, bias)),
                rounding());
    }
    EXPECT_TRUE(same_bits(backend->read(residual, kRows), stream));
  }
};

TEST_P(NormTest, Normalizes) {
  for (const int width : {72, 576, 4096, 16384}) {
    check(Norm::Kind::kRms, width, Rows::kTokens);
    check(Norm::Kind::kLayer, width, Rows::kTokens);
  }
}

TEST_P(NormTest, GathersTheOutputRows) {
  for (const int width : {200, 16384}) check(Norm::Kind::kRms, width, Rows::kOutputs);
}

TEST_P(NormTest, ReadsSomeColumnsOfAWiderMatrix) {
  constexpr int kFirst = 576;
  constexpr int kWidth = 200;
  constexpr int kCols = kFirst + kWidth + 72;
  const auto backend = make_backend({1, kRows, 1, kRows});
  const std::vector<float> weight = noise(kWidth, 1);
  const std::vector<float> values = noise(size_t{kRows} * kCols, 3);
  const Norm norm{Norm::Kind::kRms, kEpsilon, backend->pack_floats(weight)};
  const Matrix wide = backend->allocate(Rows::kTokens, kCols, Role::kHidden);
  const Matrix out = backend->allocate(Rows::kTokens, kWidth, Role::kLinearInput);
  backend->start(
      1, [&] { backend->normalize(Rows::kTokens, norm, wide.columns(kFirst, kWidth), out); });
  backend->write(wide, values);
  poison(*backend, out);
  backend->submit(plain_step(kRows));
  backend->wait();

  const std::vector<float> normed = backend->read(out, kRows);
  ErrorBound bound(rounding());
  for (int row = 0; row < kRows; ++row) {
    const auto in = rows_of(values, kCols, row).subspan(kFirst, kWidth);
    bound.add("row " + std::to_string(row), rows_of(normed, kWidth, row),
              normalize({in.begin(), in.end()}, norm.kind, weight, {}));
  }
  EXPECT_TRUE(bound.holds());
}

TEST_P(NormTest, QuantizesForItsReader) {
  for (const Quantization quantization : quantizations()) {
    // Under another writer's name, it is asked for blocks, as block-scaled weights would.
    for (const Writer writer : {Writer::kNorm, Writer::kLinear}) {
      for (const int width : {72, 4168}) {
        SCOPED_TRACE(testing::Message() << name_of(quantization) << ", width " << width);
        const auto backend = make_backend({1, kRows, 1, kRows});
        const Norm norm{Norm::Kind::kRms, kEpsilon, backend->pack_floats(noise(width, 1))};
        const Linear& reader = pack_reader(*backend, width, quantization);
        const Matrix residual = backend->allocate(Rows::kTokens, width, Role::kHidden);
        const Matrix plain = backend->allocate(Rows::kTokens, width, Role::kLinearInput);
        const Matrix out = backend->input_for(
            reader, backend->allocate(Rows::kTokens, width, Role::kLinearInput), writer);
        ASSERT_EQ(out.codes.scaling, input_scaling(reader, writer));
        backend->start(1, [&] {
          backend->normalize(Rows::kTokens, norm, residual, plain);
          backend->normalize(Rows::kTokens, norm, residual, out);
        });
        backend->write(residual, noise(static_cast<size_t>(kRows) * width, 3));
        poison(*backend, out);
        backend->submit(plain_step(kRows));
        backend->wait();
        EXPECT_TRUE(holds_codes_of(backend->read(out, kRows), backend->read(plain, kRows), width,
                                   out.codes, rounding()));
      }
    }
  }
}

TEST_P(NormTest, EmbedsTokensAndPositions) {
  constexpr int kWidth = 136;
  const auto backend = make_backend({2, 8, 2, 40}, {1, 1, 64}, 101);
  const std::vector<float> words = noise(size_t{101} * kWidth, 1);
  const std::vector<float> places = noise(size_t{40} * kWidth, 2);
  const Linear& tokens = backend->pack({source_of(words, 101, kWidth)});
  const Linear& positions = backend->pack({source_of(places, 40, kWidth)});
  const Matrix out = backend->allocate(Rows::kTokens, kWidth, Role::kHidden);
  backend->start(2, [&] { backend->embed(tokens, 1, &positions, out); });
  poison(*backend, out);

  const Step step{.sequences = {{0, 0, 1, 39, 0}, {1, 1, 3, 5, 1}},
                  .tokens = {100, 0, 17, 64},
                  .pages = {0, 1}};
  backend->submit(step);
  backend->wait();

  const std::vector<float> rows = backend->read(out, 4);
  for (int row = 0; row < 4; ++row) {
    const auto expected = sum_of(rows_of(words, kWidth, step.tokens[row]),
                                 rows_of(places, kWidth, row == 0 ? 39 : 4 + row));
    EXPECT_LT(relative_error(rows_of(rows, kWidth, row), expected), rounding());
  }
}

INSTANTIATE_FOR_ALL_TARGETS(NormTest);

}  // namespace
}  // namespace warploom
