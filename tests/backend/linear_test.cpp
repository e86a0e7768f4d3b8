#include <algorithm>
#include <cmath>

#include "backend/codes.h"
#include "backend/products.h"
#include "backend/rig.h"

namespace warploom {
namespace {

class LinearTest : public BackendTest {
 protected:
  // Holds the largest batch against float64, and every other against the largest.
  static void check(const LinearShape& shape, const std::vector<int>& batches,
                    const Form& form = {}) {
    SCOPED_TRACE(testing::Message()
                 << shape.outputs << " x " << shape.inputs << ", " << name_of(form.quantization)
                 << ", stored " << static_cast<int>(form.stored) << ", writer "
                 << static_cast<int>(form.writer));
    const int most = std::ranges::max(batches);
    const auto backend = make_backend({1, most, 1, most});
    const TestLinear weight(shape, form, 1);
    const std::vector<float> x = noise(static_cast<size_t>(most) * shape.inputs, 3);
    const Linear& linear = backend->pack(weight.source());
    const Matrix in = backend->input_for(
        linear, backend->allocate(Rows::kTokens, linear.inputs, Role::kLinearInput), form.writer);
    ASSERT_EQ(in.codes.scaling, has_codes() ? input_scaling(linear, form.writer) : Scaling::kNone);
    std::vector<Matrix> outs{backend->allocate(Rows::kTokens, linear.outputs, shape.role)};
    if (form.next != Quantization::kNone) {
      outs.push_back(backend->input_for(
          pack_reader(*backend, linear.outputs, form.next),
          backend->allocate(Rows::kTokens, linear.outputs, Role::kLinearInput), Writer::kLinear));
    }
    backend->start(1, [&] {
      for (const Matrix& out : outs) backend->linear(Rows::kTokens, linear, in, out);
    });

    // Runs the last rows of x, so that a row's place in its tile changes with the batch.
    const int cols = linear.outputs;
    const size_t size = static_cast<size_t>(most) * cols;
    const std::vector<float> before =
        shape.adds ? noise(size, 4) : std::vector(size, std::nanf(""));
    const auto run = [&](int rows) {
      poison(*backend, in);
      backend->write(in, rows_of(x, in.cols, most - rows, rows));
      for (const Matrix& out : outs) backend->write(out, rows_of(before, cols, most - rows, rows));
      backend->submit(plain_step(rows));
      backend->wait();
      return backend->read(outs.back(), rows);
    };

    const std::vector<float> all = run(most);
    const std::vector<float> plain = backend->read(outs.front(), most);
    for (int row = most - 1; row >= 0; row -= most / 12 + 1) {
      const std::vector<float> held_x = quantized(rows_of(x, in.cols, row), in.cols,
                                                  run_of(in.codes, in.cols), in.codes.quantization);
      std::vector<double> expected = weight.times({held_x.begin(), held_x.end()});
      for (int i = 0; shape.adds && i < cols; ++i) expected[i] += rows_of(before, cols, row)[i];
      EXPECT_LT(relative_error(rows_of(plain, cols, row), expected),
                rounding() + (shape.gated ? 2 : 1) * truncation(in))
          << "row " << row;
    }
    if (outs.size() > 1 && has_codes()) {
      EXPECT_TRUE(holds_codes_of(all, plain, cols, outs.back().codes, rounding()));
    }
    for (const int rows : batches) {
      EXPECT_TRUE(same_bits(run(rows), rows_of(all, cols, most - rows, rows))) << rows << " rows";
    }
  }

  static std::vector<int> batches() { return {1, 2, 5, 8, 13, 16, 31, 64, 65, 150}; }
  static std::vector<int> few_batches() { return {1, 3, 17, 70}; }

  static std::vector<Form> forms() {
    constexpr Quantization kFloat8 = Quantization::kFloat8;
    std::vector<Form> all{{kFloat8, Scaling::kRows, Writer::kNorm},
                          {kFloat8, Scaling::kNone, Writer::kLinear},
                          {kFloat8, Scaling::kBlocks, Writer::kNorm}};
    if (!GetParam().cuda) all.push_back({Quantization::kInt8});
    return all;
  }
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

TEST_P(LinearTest, AddsToTheResidual) {
  const LinearShape shape{.outputs = 328, .inputs = 200, .bias = true, .adds = true};
  check(shape, batches());
  for (const Form& form : forms()) check(shape, few_batches(), form);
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

TEST_P(LinearTest, MultipliesQuantizedValues) {
  for (const Form& form : forms()) {
    check({.outputs = 8, .inputs = 8}, few_batches(), form);
    check({.outputs = 200, .inputs = 328, .bias = true}, few_batches(), form);
    check({.outputs = 137, .inputs = 128, .role = Role::kFloat32}, few_batches(), form);
  }
}

TEST_P(LinearTest, QuantizesWhatItActivates) {
  for (Form form : forms()) {
    form.next = form.quantization;
    check({2 * 192, 136, true, Activation::kSilu, true, Role::kLinearInput}, few_batches(), form);
    check({136, 72, true, Activation::kGeluTanh, false, Role::kLinearInput}, few_batches(), form);
  }
  // A checkpoint may leave any module in 16 bits.
  check({2 * 168, 72, false, Activation::kSilu, true, Role::kLinearInput}, few_batches(),
        {.next = Quantization::kFloat8});
}

TEST_P(LinearTest, KeepsItsBitsAcrossQuantizedTileShapes) {
  for (Form form : forms()) {
    if (!GetParam().cuda) {
      check({.outputs = 40, .inputs = 1096}, {1, 140}, form);
      continue;
    }
    check({.outputs = 4096, .inputs = 1096}, {1, 24, 64, 128, 250, 500, 1300}, form);
    check({.outputs = 6144, .inputs = 584}, {1, 64, 128, 250, 700}, form);
    check({.outputs = 256, .inputs = 14336}, {1, 140}, form);
    form.next = form.quantization;
    check({2 * 14336, 328, false, Activation::kSilu, true, Role::kLinearInput}, {1, 64, 128, 300},
          form);
  }
}

INSTANTIATE_FOR_ALL_TARGETS(LinearTest);

}  // namespace
}  // namespace warploom
