// Checkpoints in FP8: their tensors, their configs, and noise in their place.
#include <array>
#include <cmath>
#include <limits>

#include "checkpoint/checkpoint.h"
#include "checkpoint/folder.h"
#include "checkpoint/noise.h"
#include "models/model.h"
#include "models/quantization_config.h"

namespace warploom {
namespace {

constexpr int kRows = 130;
constexpr int kCols = 260;  // 2 by 3 blocks, the last of them partial.

// Codes that mean 1, -2 and 0.5, in turn.
RawTensor codes(const std::string& name, size_t rows, size_t cols) {
  std::string bytes(rows * cols, '\0');
  for (size_t i = 0; i < bytes.size(); ++i) bytes[i] = "\x38\xc0\x30"[i % 3];
  return {name, "F8_E4M3", {rows, cols}, bytes};
}

RawTensor scale_pair(float first, float second) {
  const std::array values = {first, second};
  return {"w_scale", "F32", {2}, {reinterpret_cast<const char*>(values.data()), sizeof values}};
}

class Float8Weights : public FolderTest {
 protected:
  Checkpoint open(const std::vector<RawTensor>& tensors) const {
    write("model.safetensors", raw_safetensors_bytes(tensors));
    return {folder(), {}};
  }

  static TensorSpec spec(const char* name, int rows, int cols) {
    return {name, TensorSpec::Kind::kMatrix, rows, cols};
  }

  void expect_scaled(const RawTensor& scales, Scaling scaling,
                     const std::function<float(int row, int block)>& scale) const {
    SCOPED_TRACE(fmt::format("{} [{}]", scales.dtype, fmt::join(scales.shape, ", ")));
    const RawTensor weight = codes("w", kRows, kCols);
    const TensorSpec wanted = spec("w", kRows, kCols);
    EXPECT_NO_THROW(open({weight, scales}).account_for({&wanted, 1}));
    const MatrixSource source = open({weight, scales}).matrix(wanted);
    ASSERT_EQ(source.scaling, scaling);

    std::string stored((kRows - 1) * size_t{kCols}, '\0');
    source.read(1, kRows - 1, DType::kFloat8, stored.data());
    EXPECT_TRUE(stored == weight.bytes.substr(kCols));

    std::vector<float> expected;
    for (int row = 1; row < kRows; ++row) {
      for (int col = 0; col < kCols; ++col) {
        const int block = scaling == Scaling::kBlocks ? col / 128 : 0;
        ASSERT_EQ(source.scale(row, block), scale(row, block));
        expected.push_back(std::array{1.0F, -2.0F, 0.5F}[(row * kCols + col) % 3] *
                           scale(row, block));
      }
    }
    for (const DType dtype : {DType::kFloat32, DType::kFloat16, DType::kBFloat16}) {
      EXPECT_TRUE(read_rows(source, 1, kRows - 1, dtype) == expected) << name_of(dtype);
    }
  }

  // For a weight of [2, 4].
  std::function<void()> accounting(const std::vector<RawTensor>& tensors) const {
    return [this, tensors] { open(tensors).account_for(std::array{spec("w", 2, 4)}); };
  }
};

TEST_F(Float8Weights, TheShapeOfTheScalesSaysWhatSharesOne) {
  using Shape = std::vector<size_t>;
  for (const DType dtype : {DType::kFloat32, DType::kFloat16, DType::kBFloat16}) {
    for (const Shape& shape : {Shape{2, 3}, Shape{2, 1, 3, 1}}) {
      expect_scaled(raw({"w_scale_inv", shape, 0, dtype}), Scaling::kBlocks,
                    [](int row, int block) { return row / 128 * 3 + block; });
    }
  }
  for (const Shape& shape : {Shape{kRows}, Shape{kRows, 1}}) {
    expect_scaled(raw({"w_scale", shape}), Scaling::kRows, [](int row, int) { return row; });
  }
  for (const Shape& shape : {Shape{}, Shape{1}, Shape{1, 1}}) {
    expect_scaled(raw({"w_scale", shape, 3}), Scaling::kRows, [](int, int) { return 3; });
  }
}

TEST_F(Float8Weights, OneByteScalesArePowersOfTwo) {
  for (const char* dtype : {"F8_E8M0", "U8"}) {
    expect_scaled({"w_scale_inv", dtype, {2, 3}, "\x7d\x7e\x7f\x80\x81\x82"}, Scaling::kBlocks,
                  [](int row, int block) { return std::ldexp(0.25F, row / 128 * 3 + block); });
  }
}

TEST_F(Float8Weights, TakesTinyScalesAndSkipsThoseOfInputsAndCache) {
  EXPECT_NO_THROW(accounting({codes("w", 2, 4), scale_pair(0, 1e-44F), raw({"a.input_scale", {1}}),
                              raw({"a.k_scale", {}}), raw({"a.v_scale", {}})})());
}

TEST_F(Float8Weights, RefusesBadScalesByName) {
  const RawTensor weight = codes("w", 2, 4);
  const auto with = [&](const RawTensor& scales) { return accounting({weight, scales}); };
  EXPECT_TRUE(refused(accounting({weight}), {"lack w_scale or w_scale_inv", "again"}));
  EXPECT_TRUE(refused(with(raw({"w_scale", {2, 2}})), {"w_scale has shape [2, 2]", "[2, 1]"}));
  EXPECT_TRUE(refused(with(raw({"w_scale", {1, 2}})), {"w_scale has shape [1, 2]"}));
  EXPECT_TRUE(refused(with(raw({"w_scale", {0}})), {"w_scale has shape [0]"}));
  EXPECT_TRUE(refused(with(scale_pair(1, -2)), {"value 1 of w_scale is -2", "not negative"}));
  EXPECT_TRUE(refused(with(scale_pair(std::nanf(""), 1)), {"value 0 of w_scale is nan"}));
  EXPECT_TRUE(refused(with(scale_pair(1, std::numeric_limits<float>::infinity())), {"is inf"}));
  EXPECT_TRUE(refused(with({"w_scale", "F8_E8M0", {2}, "\x7f\xff"}), {"value 1", "is nan"}));
  EXPECT_TRUE(refused(with({"w_scale", "F8_E8M0", {2}, "\x7f"}), {"1 bytes of F8_E8M0"}));
  EXPECT_TRUE(refused(with({"w_scale", "F8_E4M3", {2}, "ab"}), {"w_scale is stored as"}));
}

TEST_F(Float8Weights, RefusesWhatWouldChangeTheMeaningOfTheCodes) {
  const RawTensor scales = scale_pair(1, 1);
  for (const char* dtype : {"F8_E5M2", "U8"}) {
    EXPECT_TRUE(refused(accounting({{"w", dtype, {2, 4}, "12345678"}, scales}),
                        {"w is stored as", dtype, "F8_E4M3, BF16"}));
  }
  for (const char* name : {"w_zero_point", "w_scale_2", "w_scale_inv", "a.pre_quant_scale"}) {
    EXPECT_TRUE(
        refused(accounting({codes("w", 2, 4), scales, raw({name, {1}})}), {name, "is left over"}));
  }
  EXPECT_TRUE(refused(accounting({raw({"w", {2, 4}}), scales}), {"w_scale is left over"}));
  const TensorSpec transposed{"w", TensorSpec::Kind::kTransposed, 4, 2};
  EXPECT_TRUE(refused([&] { open({codes("w", 2, 4), scales}).matrix(transposed); },
                      {"w is stored as F8_E4M3"}));
}

TEST_F(Float8Weights, TheMainDTypeIsThatOfTheOtherTensors) {
  EXPECT_EQ(open({codes("w", 8, 8), raw({"w_scale", {8}}), raw({"norm", {2}, 0, DType::kFloat16})})
                .main_dtype(),
            DType::kFloat16);
}

TEST_F(Float8Weights, TheSameCodesWithOtherScalesAreAnotherWeight) {
  for (const float scale : {1.0F, 2.0F}) {
    const Checkpoint checkpoint = open(
        {codes("a", 2, 4), raw({"a_scale", {}, 1}), codes("b", 2, 4), raw({"b_scale", {}, scale})});
    EXPECT_EQ(checkpoint.same_bytes(spec("a", 2, 4), spec("b", 2, 4)), scale == 1);
  }
}

TEST(Float8Noise, IsTheUsualNoiseInCodesAndScales) {
  const std::vector<float> usual =
      read_rows(noise_matrix("w", kRows, kCols), 5, kRows - 5, DType::kFloat32);
  for (const Scaling scaling : {Scaling::kRows, Scaling::kBlocks}) {
    const MatrixSource source = float8_noise_matrix("w", kRows, kCols, scaling);
    EXPECT_EQ(source.scaling, scaling);
    EXPECT_NE(source.scale(0, 0), source.scale(kRows - 1, 0));
    const std::vector<float> values = read_rows(source, 5, kRows - 5, DType::kFloat32);
    for (size_t i = 0; i < values.size(); ++i) {
      ASSERT_NEAR(values[i], usual[i], std::abs(usual[i]) / 3 + 1e-6) << i;
    }
  }
}

class Float8Config : public FolderTest {
 protected:
  Scaling read(const std::string& settings, const char* key = "quantization_config") const {
    const auto path = write(
        "config.json", fmt::format(R"({{"model_type": "llama", "{}": {{{}}}}})", key, settings));
    return read_quantization(HfConfig(path), folder()).float8;
  }

  // Of compressed-tensors.
  static std::string groups(const std::string& weights, const std::string& rest = "") {
    return R"("quant_method": "compressed-tensors", "config_groups": {"group_0": {"weights": {)" +
           weights + "}}}" + rest;
  }
  static std::string float8_groups(const std::string& weights, const std::string& rest = "") {
    return groups(R"("num_bits": 8, "type": "float", )" + weights, rest);
  }
};

TEST_F(Float8Config, ReadsEachFormatsScaling) {
  const std::string tensor = R"("strategy": "tensor")";
  const std::vector<std::pair<std::string, Scaling>> cases = {
      {"", Scaling::kNone},
      {R"("quant_method": "fp8", "weight_block_size": [128, 128])", Scaling::kBlocks},
      {R"("quant_method": "fp8", "activation_scheme": "static")", Scaling::kRows},
      {R"("quant_method": "fbgemm_fp8")", Scaling::kRows},
      {R"("quant_method": "modelopt", "quant_algo": "FP8")", Scaling::kRows},
      {R"("quant_algo": "FP8_PB_WO")", Scaling::kBlocks},
      {R"("quant_method": "compressed-tensors", "format": "dense", "config_groups": {},
          "kv_cache_scheme": {"num_bits": 8})",
       Scaling::kNone},
      {float8_groups(R"("strategy": "channel")", R"(, "transform_config": {})"), Scaling::kRows},
      {float8_groups(tensor, R"(, "sparsity_config": {"format": "dense"})"), Scaling::kRows},
      {float8_groups(R"("strategy": "block", "block_structure": [128, 128])"), Scaling::kBlocks},
      {float8_groups(R"("strategy": "block", "block_structure": "128x128")"), Scaling::kBlocks},
  };
  for (const auto& [settings, scaling] : cases) EXPECT_EQ(read(settings), scaling) << settings;
  EXPECT_EQ(read(R"("quantization_config": {)" + float8_groups(tensor) + "}", "compression_config"),
            Scaling::kRows);
}

TEST_F(Float8Config, RefusesEveryOtherSchemeByName) {
  const std::string tensor = R"("strategy": "tensor")";
  const std::vector<std::pair<std::string, const char*>> cases = {
      {R"("quant_method": "hqq")", R"(quant_method is "hqq")"},
      {R"("bits": 4)", "quant_method is missing"},
      {R"("quant_method": "fp8", "fmt": "e5m2")", R"(fmt is "e5m2")"},
      {R"("quant_method": "fp8", "weight_block_size": [1, 32])", "weight_block_size is [1,32]"},
      {R"("quant_method": "modelopt", "quant_algo": "NVFP4")", R"(quant_algo is "NVFP4")"},
      {groups(R"("num_bits": 4, "type": "float")"), "group_0.weights.num_bits is 4"},
      {groups(R"("num_bits": 8, "type": "lut")"), R"(weights.type is "lut")"},
      {float8_groups(R"("symmetric": false)"), "symmetric is false"},
      {float8_groups(R"("strategy": "group")"), R"(strategy is "group")"},
      {float8_groups(R"("strategy": "block", "block_structure": [64, 64])"), "is [64,64]"},
      {float8_groups(tensor, R"(, "format": "dense")"), R"(format is "dense")"},
      {float8_groups(tensor, R"(, "transform_config": {"a": 1})"), "transform_config is"},
      {float8_groups(tensor, R"(, "sparsity_config": {"format": "sparse-24-bitmask"})"),
       "sparsity_config.format is"},
  };
  for (const auto& row : cases) {
    EXPECT_TRUE(refused([&] { read(row.first); },
                        {"config.json: quantization_config.", row.second, "--quantization fp8"}))
        << row.first;
  }
}

TEST_F(Float8Config, ModelOptsOwnFileCountsOnlyWithoutAnother) {
  write("hf_quant_config.json", R"({"quantization": {"quant_algo": "FP8"}})");
  EXPECT_EQ(read(""), Scaling::kRows);
  write("hf_quant_config.json", R"({"quantization": {"quant_algo": null}})");
  EXPECT_EQ(read(""), Scaling::kNone);
  write("hf_quant_config.json", R"({"quantization": {"quant_algo": "W4A16_AWQ"}})");
  EXPECT_TRUE(refused([&] { read(""); }, {"hf_quant_config.json: quantization.quant_algo is"}));
  EXPECT_EQ(read(R"("quant_method": "fp8")"), Scaling::kRows);
}

TEST_F(Float8Config, RandomWeightsHaveTheLayersInFloat8) {
  constexpr size_t kLayerParameters = 6'476'005'376;  // Llama-2-7B
  for (const std::string settings : {"", R"("quant_method": "fp8")"}) {
    read(settings);
    const ModelInfo info = Model(folder(), /*random_weights=*/true).info();
    EXPECT_EQ(info.layer_parameters, kLayerParameters);
    EXPECT_EQ(info.float8_parameters, settings.empty() ? 0 : kLayerParameters);
  }
}

}  // namespace
}  // namespace warploom
