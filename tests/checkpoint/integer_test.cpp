#include <array>
#include <cmath>
#include <iterator>

#include "checkpoint/folder.h"
#include "checkpoint/integer_matrix.h"
#include "checkpoint/rounding.h"
#include "layers/stack.h"
#include "models/model.h"

namespace warploom {
namespace {

enum class Tool { kAwq, kGptq, kCompressed };

template <typename T>
std::string bytes_of(const std::vector<T>& values) {
  return {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(T)};
}

// Random codes, packed one nibble at a time. `order` seeds a shuffle of the groups, unless it is 0.
struct Packed {
  Packed(Tool tool, const std::string& name, size_t rows, size_t cols, size_t group,
         unsigned order = 0)
      : spec{name + ".weight", TensorSpec::Kind::kMatrix, static_cast<int>(rows),
             static_cast<int>(cols)} {
    const auto eighth = [](size_t count) { return (count + 7) / 8; };
    const size_t groups = (cols + group - 1) / group;
    const bool awq = tool == Tool::kAwq;
    const bool by_rows = tool == Tool::kCompressed;
    std::vector<int32_t> indices(cols);
    for (size_t col = 0; col < cols; ++col) indices[col] = static_cast<int32_t>(col / group);
    if (order != 0) std::ranges::shuffle(indices, std::mt19937(order));
    using Shape = std::vector<size_t>;
    const Shape shape = awq       ? Shape{cols, eighth(rows)}
                        : by_rows ? Shape{rows, eighth(cols)}
                                  : Shape{eighth(cols), rows};
    std::vector<uint32_t> codes(shape[0] * shape[1]);
    std::vector<uint32_t> zeros(groups * eighth(rows));
    std::vector<float> scales(groups * rows);
    std::mt19937 random(std::hash<std::string>()(name));
    for (size_t row = 0; row < rows; ++row) {
      const size_t shift = 4 * (awq ? std::array{0, 4, 1, 5, 2, 6, 3, 7}[row % 8] : row % 8);
      std::vector<std::pair<int, float>> grids;
      for (size_t g = 0; g < groups; ++g) {
        const auto [zero, scale] = grids.emplace_back(random() % 16, random() % 64);
        const uint32_t stored = (tool == Tool::kGptq ? zero + 15 : zero) % 16;
        zeros[by_rows ? row / 8 * groups + g : g * eighth(rows) + row / 8] |= stored << shift;
        scales[by_rows ? row * groups + g : g * rows + row] = scale;
      }
      for (size_t col = 0; col < cols; ++col) {
        const uint32_t code = random() % 16;
        const size_t word = awq       ? col * shape[1] + row / 8
                            : by_rows ? row * shape[1] + col / 8
                                      : col / 8 * rows + row;
        codes[word] |= code << (awq ? shift : 4 * (col % 8));
        const auto [zero, scale] = grids[indices[col]];
        values.push_back(static_cast<float>(static_cast<int>(code) - zero) * scale);
      }
    }
    const auto oriented = [&](size_t height) {
      return by_rows ? Shape{height, groups} : Shape{groups, height};
    };
    tensors = {
        {name + (by_rows ? ".weight_packed" : ".qweight"), "I32", shape, bytes_of(codes)},
        {name + (by_rows ? ".weight_scale" : ".scales"), "F32", oriented(rows), bytes_of(scales)},
        {name + (by_rows ? ".weight_zero_point" : ".qzeros"), "I32", oriented(eighth(rows)),
         bytes_of(zeros)},
        {name + (by_rows ? ".weight_g_idx" : ".g_idx"), "I32", {cols}, bytes_of(indices)}};
  }

  std::vector<float> part(Share rows, Share cols) const {
    std::vector<float> own;
    for (ptrdiff_t row = rows.first; row < rows.end(); ++row) {
      own.insert(own.end(), values.begin() + row * spec.cols + cols.first,
                 values.begin() + row * spec.cols + cols.end());
    }
    return own;
  }

  TensorSpec spec;
  std::vector<float> values;
  std::vector<RawTensor> tensors;
};

// As a back end would take them.
std::vector<float> from_codes(const MatrixSource& source) {
  return read_rows(int4_matrix(source.rows, source.cols, source.int4), 0, source.rows,
                   DType::kFloat32);
}

class IntegerWeights : public FolderTest {
 protected:
  Checkpoint open(const std::vector<RawTensor>& tensors) const {
    write("model.safetensors", raw_safetensors_bytes(tensors));
    return {folder(), {.packing = {.group = 128}}};
  }

  // Of stacks of the given sizes, with these columns.
  std::vector<LinearSource> stacked(const std::vector<Packed>& parts, size_t size,
                                    Share cols) const {
    std::vector<RawTensor> tensors;
    std::vector<Stack> stacks(parts.size() / size);
    for (size_t i = 0; i < parts.size(); ++i) {
      tensors.insert(tensors.end(), parts[i].tensors.begin(), parts[i].tensors.end());
      stacks[i / size].push_back({parts[i].spec.with_cols(cols)});
    }
    std::vector<LinearSource> sources =
        stacked_sources(open(tensors), stacks, Absent::kRefused,
                        [](const TensorSpec&, MatrixSource stored) { return stored; });
    std::vector<float> expected;
    std::vector<float> got;
    for (const Packed& part : parts) {
      std::ranges::copy(part.part({0, part.spec.rows}, cols), std::back_inserter(expected));
    }
    for (const LinearSource& source : sources) {
      const MatrixSource& weight = source.weight;
      std::ranges::copy(weight.int4.read ? from_codes(weight)
                                         : read_rows(weight, 0, weight.rows, DType::kFloat32),
                        std::back_inserter(got));
    }
    EXPECT_EQ(got, expected);
    return sources;
  }

  ModelInfo random_model(const std::string& settings) const {
    write("config.json", R"({"model_type": "llama", "quantization_config": {)" + settings + "}}");
    return Model(folder(), /*random_weights=*/true).info();
  }
};

TEST_F(IntegerWeights, EveryCutOfEveryLayoutKeepsItsCodesAndValues) {
  for (const Tool tool : {Tool::kAwq, Tool::kGptq, Tool::kCompressed}) {
    for (const auto& [cols, group] : {std::pair{384, 32}, {384, 128}, {384, 384}, {328, 128}}) {
      for (const unsigned order : {0, 1}) {
        const Packed packed(tool, "m", 77, cols, group, order);
        const Checkpoint checkpoint = open(packed.tensors);
        checkpoint.account_for({&packed.spec, 1});
        for (const Share rows : {Share{0, 77}, Share{5, 41}}) {
          for (const Share own : {Share{0, cols}, Share{128, 128}, Share{64, 224}, Share{7, 50}}) {
            const MatrixSource source = checkpoint.matrix(packed.spec.with(rows, own));
            ASSERT_EQ(from_codes(source), packed.part(rows, own));
            const bool shuffled = order != 0 && group < cols;
            EXPECT_EQ(source.int4.form.reorders, shuffled || own.count % kInt4Unit != 0);
            if (own.count == 384) {
              EXPECT_EQ(source.int4.form, (Int4Form{384, group, shuffled}));
            }
          }
        }
      }
    }
  }
}

TEST_F(IntegerWeights, AStackKeepsItsCodesOnlyWithOneOrder) {
  const auto form = [&](size_t group, unsigned first, unsigned second) {
    const std::vector<Packed> parts = {{Tool::kGptq, "a", 24, 256, 128, first},
                                       {Tool::kGptq, "b", 40, 256, group, second}};
    return stacked(parts, 2, {0, 256})[0].weight.int4.form;
  };
  EXPECT_EQ(form(128, 1, 1), (Int4Form{256, 128, true}));
  EXPECT_EQ(form(64, 0, 0), (Int4Form{256, 64, false}));
  EXPECT_EQ(form(128, 1, 2), Int4Form{});
  EXPECT_EQ(form(128, 0, 2), Int4Form{});
}

TEST_F(IntegerWeights, ARanksExpertsShareAFormWhateverTheirOrders) {
  std::vector<Packed> experts;
  experts.reserve(6);
  for (unsigned i = 0; i < 6; ++i) {
    experts.emplace_back(Tool::kGptq, std::to_string(i), 8, 1024, 128, i);
  }
  const std::vector<LinearSource> sources = stacked(experts, 1, {512, 512});
  for (const LinearSource& source : sources) {
    EXPECT_TRUE(source.weight.int4.form.reorders);
    EXPECT_EQ(source.weight.int4.form, sources[0].weight.int4.form);
  }
}

TEST_F(IntegerWeights, RefusesADamagedModuleByItsTensor) {
  const Packed packed(Tool::kGptq, "m", 8, 256, 128);
  using Tensors = std::vector<RawTensor>;
  const std::vector<std::pair<const char*, std::function<void(Tensors&)>>> cases = {
      {"m.qweight is F32", [](Tensors& it) { it[0].dtype = "F32"; }},
      {"calls for I32 [32, 8]", [](Tensors& it) { it[0].shape = {64, 4}; }},
      {"m.qweight has 8 bytes", [](Tensors& it) { it[0].bytes.resize(8); }},
      {"m.scales has shape [8, 2]", [](Tensors& it) { it[1].shape = {8, 2}; }},
      {"must be finite", [](Tensors& it) { it[1].bytes.replace(4, 4, "\xff\xff\xff\x7f"); }},
      {"lack m.qzeros", [](Tensors& it) { it.erase(it.begin() + 2); }},
      {"m.g_idx puts input 1 in group 2", [](Tensors& it) { it[3].bytes[4] = 2; }},
      {"m.bias is left over", [](Tensors& it) { it.push_back(raw({"m.bias", {8}})); }},
  };
  for (const auto& [words, damage] : cases) {
    Tensors tensors = packed.tensors;
    damage(tensors);
    EXPECT_TRUE(refused([&] { open(tensors).account_for({&packed.spec, 1}); }, {words}));
  }
}

TEST_F(IntegerWeights, Int8HasOneScaleOrOneForEachRowAndNoZeros) {
  const TensorSpec spec{"m.weight", TensorSpec::Kind::kMatrix, 2, 4};
  const RawTensor codes{"m.weight", "I8", {2, 4}, "\1\2\3\4\5\x80\x7f\xff"};
  const auto read = [&](const std::vector<size_t>& shape, const std::string& zeros) {
    const Checkpoint checkpoint =
        open({codes, raw({"m.weight_scale", shape, 2}), {"m.weight_zero_point", "I8", {2}, zeros}});
    return read_rows(checkpoint.matrix(spec.with({1, 1}, {1, 3})), 0, 1, DType::kFloat32);
  };
  const std::string zeros(2, '\0');
  EXPECT_EQ(read({2, 1}, zeros), (std::vector<float>{-384, 381, -3}));
  EXPECT_EQ(read({1}, zeros), (std::vector<float>{-256, 254, -2}));
  EXPECT_TRUE(refused([&] { read({2, 2}, zeros); }, {"m.weight_scale has shape [2, 2]"}));
  EXPECT_TRUE(refused([&] { read({2, 1}, "\1\1"); }, {"symmetric INT8"}));
}

TEST_F(IntegerWeights, RefusesOtherSchemesByName) {
  const std::string groups =
      R"("compressed-tensors", "config_groups": {"a": {"format": "marlin-24", "weights": )";
  const std::vector<std::pair<std::string, const char*>> cases = {
      {R"("gptq", "bits": 3)", "bits is 3"},
      {R"("gptq", "group_size": 16)", "group_size is 16"},
      {R"("gptq", "checkpoint_format": "marlin")", R"(checkpoint_format is "marlin")"},
      {R"("gptq", "is_marlin_format": true)", "is_marlin_format is true"},
      {R"("awq", "version": "GEMV")", R"(version is "GEMV")"},
      {groups + R"({"num_bits": 4, "group_size": 128}}})", R"(format is "marlin-24")"},
      {groups + R"({"num_bits": 8, "symmetric": false}}})", "symmetric is false"},
      {groups + R"({"num_bits": 8, "group_size": 128}}})", "tensor and channel"},
  };
  for (const auto& row : cases) {
    EXPECT_TRUE(refused([&] { random_model(R"("quant_method": )" + row.first); }, {row.second}));
  }
}

TEST_F(IntegerWeights, RandomWeightsAreCountedAsTheConfigSays) {
  const ModelInfo info = random_model(R"("quant_method": "awq")");
  EXPECT_EQ(info.integers.int4.parameters, info.layer_parameters);
  EXPECT_EQ(info.integers.int4.bytes, info.layer_parameters / 128 * (64 + 4));
  const ModelInfo bytes = random_model(
      R"("quant_method": "compressed-tensors", "config_groups": {"a": {"weights": {"num_bits": 8}}})");
  EXPECT_EQ(bytes.integers.int8_parameters, info.layer_parameters);
}

TEST(IntegerNoise, LiesAroundZeroWithTheUsualSpreadHoweverItIsRead) {
  for (const NoiseForm& form : {NoiseForm{.int8 = true}, NoiseForm{.int4_group = 128},
                                NoiseForm{.int4_group = 64, .reorders = true}}) {
    const MatrixSource noise = noise_matrix({"w", TensorSpec::Kind::kMatrix, 512, 520}, form);
    const std::vector<float> values = read_rows(noise, 0, 512, DType::kFloat32);
    const auto count = static_cast<double>(values.size());
    const double squares = std::inner_product(values.begin(), values.end(), values.begin(), 0.0);
    EXPECT_NEAR(std::accumulate(values.begin(), values.end(), 0.0) / count, 0, 2e-4);
    EXPECT_NEAR(std::sqrt(squares / count), kNoiseDeviation, 1e-3);
    EXPECT_EQ(read_rows(noise, 511, 1, DType::kFloat32),
              std::vector(values.end() - 520, values.end()));
  }
}

TEST(Rounding, ScalesFitBothHalvesAndErrorsAreSmallAtAnyMagnitude) {
  for (const float gain : {0.0F, 1e-3F, 1.0F, 1e5F}) {
    std::vector<float> values = read_rows(noise_matrix("w", 20, 416), 0, 20, DType::kFloat32);
    for (float& value : values) value *= gain;
    const MatrixSource rounded = rounded_to_int4(source_of(values, 20, 416), {416, 128});
    for (const float scale : Int4Rows(rounded.int4, 0, 20).scales) {
      EXPECT_EQ(to_float(from_float<Float16>(scale)), scale);
      EXPECT_EQ(to_float(from_float<BFloat16>(scale)), scale);
    }
    double squares = 0;
    for (size_t i = 0; const float got : from_codes(rounded)) {
      squares += std::pow(got - values[i++], 2);
    }
    // The best even grid of 16 steps for a whole bell curve errs by 0.107 deviations.
    EXPECT_LE(std::sqrt(squares / static_cast<double>(values.size())),
              0.107 * kNoiseDeviation * gain);
  }
}

}  // namespace
}  // namespace warploom
