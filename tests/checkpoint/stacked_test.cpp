// Tensors that are stored stacked and interleaved, unquantized or in MXFP4.
#include <array>
#include <cmath>
#include <set>
#include <utility>

#include "checkpoint/checkpoint.h"
#include "checkpoint/folder.h"

namespace warploom {
namespace {

using Kind = TensorSpec::Kind;

// Three slices, in each of which two tensors take turns.
constexpr size_t kRows = 70;
constexpr size_t kCols = 64;
constexpr size_t kStoredRows = 3 * kRows * 2;

TensorSpec part(int slice, int phase, int cols = kCols) {
  return {"w", Kind::kTransposed, kRows, cols, TensorPart{slice, 3, phase, 2}};
}

RawTensor codes() {
  std::string bytes(kStoredRows * kCols / 2, '\0');
  for (size_t i = 0; i < bytes.size(); ++i) bytes[i] = static_cast<char>(i % 251);
  return {"w_blocks", "U8", {3, 2 * kRows, 2, 16}, bytes};
}

RawTensor exponents() {
  std::string bytes(kStoredRows * 2, '\0');
  for (size_t i = 0; i < bytes.size(); ++i) bytes[i] = static_cast<char>(120 + i % 13);
  return {"w_scales", "U8", {3, 2 * kRows, 2}, bytes};
}

class StackedWeights : public FolderTest {
 protected:
  Checkpoint open(const std::vector<RawTensor>& tensors, NamingRules naming = {}) const {
    write("model.safetensors", raw_safetensors_bytes(tensors));
    return {folder(), std::move(naming)};
  }

  std::function<void()> accounting(const std::vector<RawTensor>& tensors, int cols = kCols) const {
    return [=, this] { open(tensors).account_for(std::array{part(0, 0, cols), part(2, 1, cols)}); };
  }
};

TEST_F(StackedWeights, APartIsEveryOtherOutputOfItsSlice) {
  const Checkpoint checkpoint = open({raw({"w", {3, kCols, 2 * kRows}}), raw({"b", {3, 6}})});
  std::vector<float> expected;
  for (size_t row = 1; row < kRows; ++row) {
    for (size_t col = 0; col < kCols; ++col) {
      expected.push_back(static_cast<float>(((2 * kCols + col) * kRows + row) * 2 + 1));
    }
  }
  EXPECT_TRUE(read_rows(checkpoint.matrix(part(2, 1)), 1, kRows - 1, DType::kFloat32) == expected);
  EXPECT_EQ(checkpoint.floats({"b", Kind::kBias, 1, 3, TensorPart{1, 3, 0, 2}}),
            (std::vector<float>{6, 8, 10}));
  EXPECT_TRUE(refused(accounting({raw({"w", {3, 2 * kRows, kCols}})}),
                      {"w has shape [3, 140, 64]", "calls for [3, 64, 140]"}));
}

TEST_F(StackedWeights, Mxfp4GivesItsCodesOrTheirValues) {
  EXPECT_NO_THROW(accounting({codes(), exponents()})());
  const MatrixSource source = open({codes(), exponents()}).matrix(part(2, 1));
  std::array<uint8_t, 2 * kCols / 2> read_codes{};
  std::array<uint8_t, 4> read_exponents{};
  source.read_mx(kRows - 2, 2, read_codes.data(), read_exponents.data());
  const std::vector<float> values = read_rows(source, kRows - 2, 2, DType::kBFloat16);

  constexpr std::array<float, 8> kMagnitudes = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
  for (size_t i = 0; i < values.size(); ++i) {
    const size_t stored = (kStoredRows - 3 + i / kCols * 2) * kCols + i % kCols;
    ASSERT_EQ(read_codes[i / 2], stored / 2 % 251);
    ASSERT_EQ(read_exponents[i / 32], 120 + stored / 32 % 13);
    const int code = i % 2 == 0 ? read_codes[i / 2] % 16 : read_codes[i / 2] / 16;
    const float magnitude = std::ldexp(kMagnitudes[code % 8], read_exponents[i / 32] - 127);
    ASSERT_EQ(values[i], code < 8 ? magnitude : -magnitude);
  }
}

TEST_F(StackedWeights, RefusesBadMxfp4ByName) {
  EXPECT_TRUE(refused(accounting({codes()}), {"lack w_scales"}));
  EXPECT_TRUE(refused(accounting({exponents()}), {"lack w,"}));
  EXPECT_TRUE(refused(accounting({codes(), exponents()}, 96),
                      {"w_blocks is U8 [3, 140, 2, 16]", "calls for U8 [3, 140, 3, 16]"}));
  EXPECT_TRUE(refused(accounting({codes(), exponents()}, 70), {"multiples of 32", "70"}));
  EXPECT_TRUE(refused(accounting({codes(), exponents(), raw({"w", {1}})}), {"w is left over"}));
  RawTensor cut = codes();
  cut.bytes.pop_back();
  EXPECT_TRUE(refused(accounting({cut, exponents()}), {"w_blocks is", "in 13439 bytes"}));
  EXPECT_TRUE(
      refused(accounting({codes(), raw({"w_scales", {3, 2 * kRows, 2}})}), {"w_scales is F32"}));
}

TEST_F(StackedWeights, RefusesAnExponentThatOverflows) {
  const auto reading = [&](int exponent) {
    RawTensor spoiled = exponents();
    spoiled.bytes.back() = static_cast<char>(exponent);
    return [source = open({codes(), spoiled}).matrix(part(2, 1))] {
      read_rows(source, 0, kRows, DType::kFloat32);
    };
  };
  EXPECT_NO_THROW(reading(252)());
  EXPECT_TRUE(refused(reading(253), {"w_scales holds 253 for expert 2", "again"}));
}

TEST_F(StackedWeights, AnIgnoredModuleIsNotLeftOver) {
  const NamingRules naming{.optional_prefix = "model.", .ignored_prefixes = {"model.layers.6."}};
  EXPECT_NO_THROW(
      open({raw({"model.layers.6.a", {1}}), raw({"layers.6.b", {1}})}, naming).account_for({}));
  EXPECT_TRUE(refused([&] { open({raw({"model.layers.61.a", {1}})}, naming).account_for({}); },
                      {"layers.61.a is left over"}));
}

TEST(StackedNoise, DiffersByPartAndHasTheDeviationOfItsForm) {
  for (const NoiseForm& form : {NoiseForm{}, NoiseForm{.mxfp4 = true}, NoiseForm{.gain = 8}}) {
    const Checkpoint noise = Checkpoint::noise({{"w", form}});
    std::set<std::vector<float>> seen;
    for (const TensorSpec& tensor : {part(0, 0), part(0, 1), part(1, 0)}) {
      const std::vector<float> values = noise.floats(tensor);
      EXPECT_TRUE(seen.insert(values).second);
      const double squares = std::inner_product(values.begin(), values.end(), values.begin(), 0.0);
      EXPECT_NEAR(std::sqrt(squares / (kRows * kCols)) / form.gain, 0.02, 0.002);
      const MatrixSource source = noise.matrix(tensor);
      EXPECT_EQ(bool{source.read_mx}, form.mxfp4);
      EXPECT_EQ(read_rows(source, kRows - 1, 1, DType::kFloat32),
                std::vector(values.end() - kCols, values.end()));
    }
  }
}

}  // namespace
}  // namespace warploom
