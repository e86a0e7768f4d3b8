#include <algorithm>
#include <cmath>
#include <numbers>

#include "backend/rig.h"

namespace warploom {
namespace {

struct Shape {
  int outputs;  // Before gating.
  int inputs;
  bool bias = false;
  Activation activation = Activation::kNone;
  bool gated = false;
  Role role = Role::kHidden;
};

double activate(Activation activation, double x) {
  if (activation == Activation::kSilu) return x / (1 + std::exp(-x));
  if (activation == Activation::kNone) return x;
  return x / 2 * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x)));
}

std::vector<double> reference(const Shape& shape, const std::vector<float>& weight,
                              const std::vector<float>& bias, std::span<const float> x) {
  std::vector<double> y(shape.outputs);
  for (int n = 0; n < shape.outputs; ++n) {
    const std::span<const float> row = rows_of(weight, shape.inputs, n);
    for (int k = 0; k < shape.inputs; ++k) y[n] += double{row[k]} * x[k];
    if (shape.bias) y[n] += bias[n];
  }
  const int width = shape.gated ? shape.outputs / 2 : shape.outputs;
  for (int n = 0; n < width; ++n) {
    y[n] = activate(shape.activation, y[n]) * (shape.gated ? y[n + width] : 1);
  }
  y.resize(width);
  return y;
}

class LinearTest : public BackendTest {
 protected:
  // Holds the largest batch against float64, and every other against the largest.
  static void check(const Shape& shape, const std::vector<int>& batches) {
    SCOPED_TRACE(testing::Message() << shape.outputs << " x " << shape.inputs);
    const int most = std::ranges::max(batches);
    const auto backend = make_backend({1, most, 1, most});
    const std::vector<float> weight = noise(static_cast<size_t>(shape.outputs) * shape.inputs, 1,
                                            1 / std::sqrt(static_cast<float>(shape.inputs)));
    const std::vector<float> bias = noise(shape.bias ? shape.outputs : 0, 2);
    const std::vector<float> x = noise(static_cast<size_t>(most) * shape.inputs, 3);
    const Linear& linear = backend->pack(
        {source_of(weight, shape.outputs, shape.inputs), bias, shape.activation, shape.gated});
    const Matrix in = backend->allocate(Rows::kTokens, linear.inputs, Role::kLinearInput);
    const Matrix out = backend->allocate(Rows::kTokens, linear.outputs, shape.role);
    backend->start(1, [&] { backend->linear(Rows::kTokens, linear, in, out); });

    // Runs the last rows of x, so that a row's place in its tile changes with the batch.
    const auto run = [&](int rows) {
      poison(*backend, in);
      backend->write(in, rows_of(x, in.cols, most - rows, rows));
      backend->write(out, std::vector(static_cast<size_t>(rows) * out.cols, std::nanf("")));
      backend->submit(plain_step(rows));
      backend->wait();
      return backend->read(out, rows);
    };

    const std::vector<float> all = run(most);
    for (int row = most - 1; row >= 0; row -= most / 12 + 1) {
      EXPECT_LT(relative_error(rows_of(all, out.cols, row),
                               reference(shape, weight, bias, rows_of(x, in.cols, row))),
                rounding())
          << "row " << row;
    }
    for (const int rows : batches) {
      EXPECT_TRUE(same_bits(run(rows), rows_of(all, out.cols, most - rows, rows)))
          << rows << " rows";
    }
  }

  static std::vector<int> batches() { return {1, 2, 5, 8, 13, 16, 31, 64, 65, 150}; }
};

TEST_P(LinearTest, MultipliesWithTailsInEveryDimension) {
  check({.outputs = 8, .inputs = 8}, batches());
  check({.outputs = 328, .inputs = 200}, batches());
  check({.outputs = 72, .inputs = 2888}, batches());
}

TEST_P(LinearTest, AddsABiasAndActivates) {
  check({.outputs = 200, .inputs = 136, .bias = true}, batches());
  check({200, 136, true, Activation::kGeluTanh, false, Role::kLinearInput}, batches());
}

TEST_P(LinearTest, GatesOneHalfByTheOther) {
  check({2 * 168, 136, false, Activation::kSilu, true, Role::kLinearInput}, batches());
  check({2 * 168, 136, true, Activation::kGeluTanh, true, Role::kLinearInput}, batches());
}

TEST_P(LinearTest, WritesLogitsOfAnyWidth) {
  check({.outputs = 1001, .inputs = 128, .role = Role::kFloat32}, batches());
}

// Wide enough that a GPU picks each of its tiles, and gives some blocks several.
TEST_P(LinearTest, KeepsItsBitsAcrossTileShapes) {
  if (!GetParam().cuda) {
    check({.outputs = 520, .inputs = 1096}, {1, 40, 200});
    return;
  }
  check({.outputs = 4096, .inputs = 1096}, {1, 24, 64, 128, 250, 500, 1300});
  check({.outputs = 6144, .inputs = 584}, {1, 64, 128, 250, 700});
  check({2 * 14336, 328, false, Activation::kSilu, true, Role::kLinearInput}, {1, 64, 128, 300});
  check({.outputs = 50257, .inputs = 200, .role = Role::kFloat32}, {1, 64, 130});
}

INSTANTIATE_FOR_ALL_TARGETS(LinearTest);

}  // namespace
}  // namespace warploom
