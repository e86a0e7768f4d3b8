// A rank's part of a weight has the values of the whole, however it is held.
#include <gmock/gmock.h>

#include "checkpoint/checkpoint.h"

namespace warploom {
namespace {

constexpr int kWholeRows = 320;
constexpr int kWholeCols = 384;

struct Cutting {
  MatrixSource whole;
  MatrixSource part;
  std::vector<float> expected;

  Cutting(NoiseForm form, Share rows, Share cols) {
    const Checkpoint checkpoint = Checkpoint::noise({{"w", form}});
    const TensorSpec tensor{
        "w",          TensorSpec::Kind::kMatrix,
        rows.count,   cols.count,
        std::nullopt, TensorCut{rows.first, cols.first, kWholeRows, kWholeCols}};
    whole = checkpoint.matrix(tensor.whole());
    part = checkpoint.matrix(tensor);
    std::vector<float> row(kWholeCols);
    for (int index = rows.first; index < rows.end(); ++index) {
      whole.read(index, 1, DType::kFloat32, row.data());
      expected.insert(expected.end(), row.begin() + cols.first, row.begin() + cols.end());
    }
  }

  template <typename T>
  std::vector<T> read(DType dtype) const {
    std::vector<T> values(expected.size());
    part.read(0, part.rows, dtype, values.data());
    return values;
  }

  std::vector<float> scaled_codes() const {
    std::vector<float> values;
    for (int index = 0; const Float8 code : read<Float8>(DType::kFloat8)) {
      const int block = part.scaling == Scaling::kBlocks ? index % part.cols / kFloat8Block : 0;
      values.push_back(to_float(code) * part.scale(index++ / part.cols, block));
    }
    return values;
  }
};

TEST(Cut, KeepsCodesWhereTheirScalesFit) {
  for (const Cutting& cut : {Cutting({Scaling::kRows}, {5, 70}, {13, 200}),
                             Cutting({Scaling::kBlocks}, {64, 200}, {128, 130})}) {
    EXPECT_EQ(cut.part.scaling, cut.whole.scaling);
    EXPECT_EQ(cut.read<float>(DType::kFloat32), cut.expected);
    EXPECT_EQ(cut.scaled_codes(), cut.expected);
  }
}

TEST(Cut, GivesOnlyValuesWithinABlock) {
  for (const Cutting& cut : {Cutting({Scaling::kBlocks}, {32, 200}, {0, kWholeCols}),
                             Cutting({Scaling::kBlocks}, {0, kWholeRows}, {64, 200}),
                             Cutting({.mxfp4 = true}, {0, kWholeRows}, {16, 64})}) {
    EXPECT_EQ(cut.part.scaling, Scaling::kNone);
    EXPECT_FALSE(cut.part.read_mx);
    EXPECT_EQ(cut.read<float>(DType::kFloat32), cut.expected);
  }
}

TEST(Cut, KeepsWholeBlocksOfMxfp4) {
  const Cutting cut({.mxfp4 = true}, {3, 41}, {96, 160});
  std::vector<uint8_t> codes(cut.expected.size() / 2);
  std::vector<uint8_t> exponents(cut.expected.size() / kMxBlock);
  cut.part.read_mx(0, cut.part.rows, codes.data(), exponents.data());
  for (size_t i = 0; i < cut.expected.size(); ++i) {
    ASSERT_EQ(mx_value(codes[i / 2] >> (i % 2 * 4), exponents[i / kMxBlock]), cut.expected[i]);
  }
}

TEST(Shares, CoverTheWidthWithoutAnEmptyOne) {
  for (int parts = 1; parts <= 9; ++parts) {
    for (int width = parts; width < 1200; ++width) {
      int next = 0;
      for (int index = 0; index < parts; ++index) {
        const Share share = columns_of(width, parts, index, kFloat8Block);
        ASSERT_EQ(share.first, next);
        ASSERT_GT(share.count, 0);
        ASSERT_TRUE(width < parts * kFloat8Block || share.first % kFloat8Block == 0);
        next = share.end();
      }
      ASSERT_EQ(next, width);
    }
  }
}

}  // namespace
}  // namespace warploom
