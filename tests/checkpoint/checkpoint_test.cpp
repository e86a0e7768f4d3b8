#include "checkpoint/checkpoint.h"

#include <array>
#include <cmath>
#include <set>

#include "checkpoint/folder.h"
#include "checkpoint/noise.h"

namespace warploom {
namespace {

using Kind = TensorSpec::Kind;

constexpr std::array kDTypes = {DType::kFloat32, DType::kFloat16, DType::kBFloat16};

class Weights : public FolderTest {
 protected:
  Checkpoint open() const { return {folder(), {"model.", {".mask"}}}; }
  Checkpoint open(const std::vector<TestTensor>& tensors) const {
    write("model.safetensors", safetensors_bytes(tensors));
    return open();
  }
  std::function<void()> opening() const {
    return [this] { open(); };
  }
  std::function<void()> opening(const std::string& header, size_t data_bytes) const {
    write("model.safetensors", safetensors_bytes(header, std::string(data_bytes, '\0')));
    return opening();
  }
};

TEST_F(Weights, ReadsRowsFromAnyDTypeIntoAny) {
  for (const DType stored : kDTypes) {
    const Checkpoint checkpoint = open({{"w", {4, 2}, 0, stored}, {"t", {2, 100}, 0, stored}});
    EXPECT_EQ(checkpoint.main_dtype(), stored);
    std::vector<float> transposed;
    for (int row = 3; row < 100; ++row) {
      transposed.push_back(static_cast<float>(row));
      transposed.push_back(static_cast<float>(row + 100));
    }
    for (const DType wanted : kDTypes) {
      EXPECT_EQ(read_rows(checkpoint.matrix({"w", Kind::kMatrix, 4, 2}), 1, 2, wanted),
                (std::vector<float>{2, 3, 4, 5}));
      EXPECT_EQ(read_rows(checkpoint.matrix({"t", Kind::kTransposed, 100, 2}), 3, 97, wanted),
                transposed);
    }
  }
}

TEST_F(Weights, ASourceOutlivesItsCheckpointAndReadsMegabytesTwice) {
  const MatrixSource source = open({{"w", {1100, 1000}}}).matrix({"w", Kind::kMatrix, 1100, 1000});
  std::vector<float> expected(1'099'000);
  std::iota(expected.begin(), expected.end(), 1000.0F);
  EXPECT_TRUE(read_rows(source, 1, 1099, DType::kFloat32) == expected);
  EXPECT_TRUE(read_rows(source, 1, 1099, DType::kFloat32) == expected);
}

TEST_F(Weights, AccountsForEveryTensor) {
  const Checkpoint checkpoint = open({{"a", {2, 3}}, {"model.b", {3}}, {"h.0.mask", {1}}});
  const auto accounting = [&](const std::vector<TensorSpec>& tensors) {
    return [&checkpoint, tensors] { checkpoint.account_for(tensors); };
  };
  const TensorSpec a{"model.a", Kind::kMatrix, 2, 3};
  const TensorSpec b{"model.b", Kind::kBias, 1, 3};
  EXPECT_NO_THROW(accounting({a, b})());
  EXPECT_TRUE(refused(accounting({a}), {"model.safetensors: model.b is left over"}));
  EXPECT_TRUE(refused(accounting({a, b, {"model.c"}}), {"lack model.c"}));
  EXPECT_TRUE(refused(accounting({{"model.a", Kind::kTransposed, 2, 3}, b}),
                      {"model.a has shape [2, 3]", "calls for [3, 2]"}));
}

TEST_F(Weights, RefusesAnUnsupportedDTypeOnlyWhereItIsNeeded) {
  opening(R"({"w":{"dtype":"F8_E4M3","shape":[2],"data_offsets":[0,2]}})", 2)();
  EXPECT_TRUE(
      refused([&] { open().floats({"w", Kind::kBias, 1, 2}); }, {"w is stored as F8_E4M3"}));
}

TEST_F(Weights, RefusesAFileCutAtAnyByte) {
  const std::string bytes = safetensors_bytes({{"a", {2}}, {"b", {3}}});
  for (size_t size = 1; size < bytes.size(); ++size) {
    write("model.safetensors", bytes.substr(0, size));
    EXPECT_TRUE(refused(opening(), {"model.safetensors is cut short", "download"})) << size;
  }
}

TEST_F(Weights, RefusesHeadersThatLie) {
  const auto entry = [](const char* shape, const char* offsets) {
    return fmt::format(R"({{"dtype":"F32","shape":{},"data_offsets":{}}})", shape, offsets);
  };
  const auto with = [&](const std::string& value) { return opening(R"({"w":)" + value + "}", 8); };
  EXPECT_NO_THROW(with(entry("[2]", "[0,8]"))());
  EXPECT_TRUE(refused(with(entry("[3]", "[0,8]")), {"8 bytes to w", "F32 [3]"}));
  // 2^62 + 2 values take 8 bytes, modulo 2^64.
  EXPECT_TRUE(refused(with(entry("[4611686018427387906]", "[0,8]")), {"does not fit"}));
  EXPECT_TRUE(refused(with(entry("[2,0]", "[0,8]")), {"does not fit"}));
  EXPECT_TRUE(refused(with(entry("[2]", "[0,18446744073709551615]")), {"cut short"}));
  EXPECT_TRUE(refused(with(entry("[1]", "[4,8]")), {"no tensor claims"}));
  EXPECT_TRUE(refused(with(entry("[1]", "[0,4]")), {"no tensor claims"}));
  EXPECT_TRUE(
      refused(with(entry("[2]", "[0,8]") + R"(,"v":)" + entry("[1]", "[4,8]")), {"overlap"}));
  for (const std::string& bad : {entry("[-2]", "[0,8]"), entry("2", "[0,8]"), entry("[2]", "[8,0]"),
                                 entry("[2]", "[]"), std::string("7"), std::string("{}")}) {
    EXPECT_TRUE(refused(with(bad), {"malformed entry for w"})) << bad;
  }
  write("model.safetensors", std::string(8, '\xff') + "{}");
  EXPECT_TRUE(refused(opening(), {"header alone needs 18446744073709551615"}));
  write("model.safetensors", "<!DOCTYPE html>");
  EXPECT_TRUE(refused(opening(), {"not a safetensors file"}));
}

TEST_F(Weights, TheIndexDecidesWhichShardHoldsATensor) {
  const auto index = [&](const char* b_file) {
    write("model.safetensors.index.json",
          fmt::format(R"({{"weight_map":{{"a":"1.safetensors","b":"{}"}}}})", b_file));
  };
  write("1.safetensors", safetensors_bytes({{"a", {1}, 10}, {"b", {1}, -1}}));
  write("2.safetensors", safetensors_bytes({{"b", {1}, 20}, {"unlisted", {1}}}));
  write("3.safetensors", safetensors_bytes({{"c", {1}}}));
  index("2.safetensors");
  EXPECT_EQ(open().floats({"b", Kind::kBias, 1, 1}), std::vector<float>{20});
  EXPECT_TRUE(open().holds({"unlisted"}));
  EXPECT_FALSE(open().holds({"c"}));

  index("3.safetensors");
  EXPECT_TRUE(refused(opening(), {"3.safetensors lacks b"}));
  index("4.safetensors");
  EXPECT_TRUE(refused(opening(), {"4.safetensors is missing"}));
  index("../2.safetensors");
  EXPECT_TRUE(refused(opening(), {"not a plain file name"}));
  write("model.safetensors.index.json", R"({"weight_map": {"a": 1}})");
  EXPECT_TRUE(refused(opening(), {"index.json has no weight_map"}));
}

TEST_F(Weights, NeedsNoShardThatHoldsOnlyTowers) {
  const auto index = write("model.safetensors.index.json", R"({"weight_map": {
      "a": "一.safetensors", "vision_tower.b": "一.safetensors",
      "model.vision_tower.c": "2.safetensors", "model.audio_tower.d": "2.safetensors"}})");
  write("一.safetensors", safetensors_bytes({{"a", {1}, 10}, {"vision_tower.b", {1}}}));
  EXPECT_EQ(needed_shards(index), std::set<std::string>{"一.safetensors"});
  EXPECT_EQ(open().floats({"a", Kind::kBias, 1, 1}), std::vector<float>{10});
}

TEST_F(Weights, SaysWhatToDoWithoutSafetensors) {
  EXPECT_TRUE(refused(opening(), {"neither model.safetensors", "--random-weights"}));
  write("pytorch_model.bin", "PK");
  EXPECT_TRUE(refused(opening(), {"pytorch_model.bin is not read", "save_pretrained"}));
  write("consolidated.safetensors", "");
  EXPECT_TRUE(refused(opening(), {"consolidated.safetensors is not read", "rename it"}));
  write("model-00001-of-00002.safetensors", "");
  EXPECT_TRUE(refused(opening(), {"the index that belongs with model-00001"}));
}

TEST(Noise, DependsOnNeitherChunkingNorDType) {
  const MatrixSource source = noise_matrix("w", 9, 77);
  for (const DType dtype : kDTypes) {
    std::vector<float> chunked = read_rows(source, 0, 4, dtype);
    for (const float value : read_rows(source, 4, 5, dtype)) chunked.push_back(value);
    EXPECT_EQ(chunked, read_rows(source, 0, 9, dtype));
    const std::vector<float> exact = read_rows(source, 0, 9, DType::kFloat32);
    for (size_t i = 0; i < exact.size(); ++i) ASSERT_NEAR(chunked[i], exact[i], 3e-4);
  }
}

TEST(Noise, LooksLikeWeights) {
  const Checkpoint noise = Checkpoint::noise();
  const std::vector<float> values = noise.floats({"w", Kind::kMatrix, 2000, 128});
  const auto count = static_cast<double>(values.size());
  EXPECT_NEAR(std::reduce(values.begin(), values.end(), 0.0) / count, 0, 5e-4);
  const double squares = std::inner_product(values.begin(), values.end(), values.begin(), 0.0);
  EXPECT_NEAR(std::sqrt(squares / count), 0.02, 5e-4);

  std::set<std::vector<float>> rows;
  for (auto row = values.begin(); row != values.end(); row += 128) rows.emplace(row, row + 128);
  EXPECT_EQ(rows.size(), 2000);
  EXPECT_FALSE(rows.contains(noise.floats({"v", Kind::kMatrix, 1, 128})));
  for (const float scale : noise.floats({"norm", Kind::kScale, 1, 128})) EXPECT_NEAR(scale, 1, 0.1);
}

}  // namespace
}  // namespace warploom
