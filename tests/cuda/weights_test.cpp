// The weight loader and its regions, on the stand-in driver, whose memory the host can read.
#include "cuda/weights.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <random>
#include <thread>

#include "base/error.h"
#include "cuda/kernels/gemm.h"
#include "stand_in.h"

namespace warploom::cuda {
namespace {

using Sources = std::vector<LinearSource>;

struct Shape {
  const char* name;
  int rows;
  int cols;
  bool gated = false;
  int experts = 0;
};

constexpr Shape kShapes[] = {{"plain", 100, 256},
                             {"gated", 256, 256, true},
                             {"padded", 128, 200, true},
                             {"pieces", 1100, 2048},
                             {"gated_pieces", 2176, 2048, true},
                             {"experts", 72, 136, false, 3},
                             {"gated_experts", 128, 256, true, 3}};

enum class Kind { kPlain, kQuantized, kRowScales, kBlockScales };

class WeightsTest : public testing::TestWithParam<std::tuple<Shape, Kind>> {
 protected:
  const Shape shape = std::get<0>(GetParam());
  const Kind kind = std::get<1>(GetParam());
  const DType stored = kind > Kind::kQuantized ? DType::kFloat8 : DType::kBFloat16;
  Region matrices{0, true};
  Region floats;
  WeightLoader loader{DType::kBFloat16, 3, matrices, floats};

  Sources make(int seed) const {
    std::minstd_rand random(seed);
    const auto draw = [&](size_t count) {
      std::vector<float> values(count);
      for (float& value : values) value = static_cast<float>(random() % 4001) / 500 - 4;
      return values;
    };
    Sources sources(std::max(shape.experts, 1));
    for (LinearSource& source : sources) {
      source.weight = source_of(draw(shape.rows * shape.cols), shape.rows, shape.cols);
      source.bias = draw(shape.rows);
      source.gated = shape.gated;
      if (kind != Kind::kPlain) source.quantization = Quantization::kFloat8;
      if (stored != DType::kFloat8) continue;
      const int run = kind == Kind::kRowScales ? 1 : kScaleRunRows;
      source.weight.scaling = run == 1 ? Scaling::kRows : Scaling::kBlocks;
      source.weight.scale = [run, scales = draw(shape.rows + 16)](int row, int block) {
        return scales[row / run * run + block];
      };
    }
    return sources;
  }

  PackedLinear load(const Sources& sources) {
    return shape.experts > 0 ? loader.load_experts(sources) : loader.load(sources[0]);
  }

  // By kernels/gemm.h.
  void expect_layout(const PackedLinear& packed, const Sources& sources) const {
    const DType held = kind == Kind::kPlain ? DType::kBFloat16 : DType::kFloat8;
    const size_t row_bytes = round_up(shape.cols * size_of(held), size_t{128});
    const int unit = shape.gated && kind != Kind::kPlain ? 256 : 64;
    const int apart = shape.experts > 0 ? round_up(shape.rows, unit) : shape.rows;
    const size_t rows = sources.size() * apart;
    const int chunks = ceil_div(shape.cols, 128);
    const size_t runs = ceil_div(rows, size_t{64});
    std::vector<std::byte> weight(rows * row_bytes);
    std::vector<float> bias(rows + kGemmMaxCols);
    std::vector<float> scales(kind == Kind::kBlockScales ? chunks * runs * 4 : bias.size());
    for (size_t place = 0; place < rows; ++place) {
      const LinearSource& source = sources[place / apart];
      int row = place % apart;
      if (row >= shape.rows) continue;
      if (shape.gated) row = row / 16 * 8 + row % 8 + (row % 16 < 8 ? 0 : shape.rows / 2);
      bias[place] = source.bias[row];
      std::byte* out = &weight[place * row_bytes];
      if (kind == Kind::kQuantized) {
        std::vector<uint16_t> bits(shape.cols);
        std::vector<float> values(shape.cols);
        source.weight.read(row, 1, stored, bits.data());
        convert(bits.data(), stored, values.data(), DType::kFloat32, shape.cols);
        const auto [low, high] = std::ranges::minmax(values);
        scales[place] = float8_scale(std::max(-low, high));
        for (float& value : values) value *= 1 / scales[place];
        convert(values.data(), DType::kFloat32, out, held, shape.cols);
      } else {
        source.weight.read(row, 1, held, out);
      }
      if (kind == Kind::kRowScales) scales[place] = source.weight.scale(row, 0);
      for (int chunk = 0; kind == Kind::kBlockScales && chunk < chunks; ++chunk) {
        float* run = &scales[(chunk * runs + place / 64) * 4];
        run[place / 8 % 2] = source.weight.scale(row, chunk);
        if (!shape.gated) run[1] = run[0];
      }
    }
    ASSERT_EQ(packed.stride * size_of(packed.dtype), row_bytes);
    ASSERT_EQ(packed.stacked_rows(), rows);
    EXPECT_TRUE(std::equal(weight.begin(), weight.end(), packed.weight));
    EXPECT_TRUE(std::equal(bias.begin(), bias.end(), packed.bias));
    EXPECT_TRUE(kind == Kind::kPlain || std::equal(scales.begin(), scales.end(), packed.scales));
  }
};

TEST_P(WeightsTest, PacksAsTheKernelsRead) { expect_layout(load(make(1)), make(1)); }

// Each call gives one part of one source, and offers wrong values for all that it keeps.
TEST_P(WeightsTest, ReloadsInParts) {
  const PackedLinear packed = load(make(1));
  const Sources wanted = make(2);
  const int edge = shape.gated ? shape.rows / 2 : kind == Kind::kBlockScales ? 64 : 37;
  const Share parts[] = {{0, edge}, {edge, shape.rows - edge}};
  Sources kept = make(3);
  for (LinearSource& source : kept) source.kept_rows = source.kept_biases = {parts[0], parts[1]};
  for (size_t index = 0; index < wanted.size(); ++index) {
    for (const int part : {0, 1}) {
      Sources sources = kept;
      const MatrixSource& right = wanted[index].weight;
      const MatrixSource& wrong = kept[index].weight;
      sources[index].kept_rows = {parts[1 - part]};
      sources[index].kept_biases = {parts[part]};
      std::copy_n(&wanted[index].bias[parts[1 - part].first], parts[1 - part].count,
                  &sources[index].bias[parts[1 - part].first]);
      sources[index].weight.read = [&](int first, int count, DType dtype, void* out) {
        const bool is_given = parts[part].contains(first) && first + count <= parts[part].end();
        (is_given ? right : wrong).read(first, count, dtype, out);
      };
      sources[index].weight.scale = [&](int row, int block) {
        return (parts[part].contains(row) ? right : wrong).scale(row, block);
      };
      loader.reload(sources, packed);
    }
  }
  loader.reload(kept, packed);
  expect_layout(packed, wanted);
}

TEST_P(WeightsTest, ReloadsAfterAPauseThatKeptNothing) {
  const PackedLinear packed = load(make(1));
  matrices.pause(false);
  matrices.resume();
  loader.reload(make(2), packed);
  expect_layout(packed, make(2));
}

// A source is two tensors. With no gap, the first ends where the second's allocation begins.
TEST_P(WeightsTest, TakesRowsThatLieOnTheGpu) {
  constexpr int kEdge = 20;
  constexpr size_t kFirstBytes = 1 << 20;
  for (const size_t gap : {0, 6}) {
    const size_t stride = shape.cols * size_of(stored) + gap;
    Sources sources = make(1);
    for (LinearSource& source : sources) {
      std::byte* first = floats.allocate(kFirstBytes) + kFirstBytes - kEdge * stride;
      ASSERT_EQ(floats.allocate(shape.rows * stride), first + kEdge * stride);
      const auto place = [=](int row) { return first + (row < kEdge ? row : row + gap) * stride; };
      for (int row = 0; row < shape.rows; ++row) source.weight.read(row, 1, stored, place(row));
      source.weight.on_gpu = [=, this](int row) { return GpuRows{place(row), stride, stored}; };
      // Rows that need padding pass through the host.
      if (shape.cols % 128 == 0) source.weight.read = [](auto...) { FAIL() << "read"; };
    }
    expect_layout(load(sources), make(1));
  }
}

std::string case_name(const testing::TestParamInfo<WeightsTest::ParamType>& info) {
  constexpr const char* kKinds[] = {"_bfloat16", "_quantized", "_row_scales", "_block_scales"};
  return std::string(std::get<0>(info.param).name) + kKinds[int(std::get<1>(info.param))];
}

INSTANTIATE_TEST_SUITE_P(StandIn, WeightsTest,
                         testing::Combine(testing::ValuesIn(kShapes),
                                          testing::Values(Kind::kPlain, Kind::kQuantized,
                                                          Kind::kRowScales, Kind::kBlockScales)),
                         case_name);

class RegionTest : public testing::Test {
 protected:
  static constexpr size_t kBytes = 100'000;
  Region region{0, true};
  std::vector<std::byte*> blocks{region.allocate(kBytes), region.allocate(kBytes)};

  void TearDown() override { stand_in() = {stand_in().used_bytes}; }
  void fill(int byte) {
    for (std::byte* block : blocks) std::memset(block, byte, kBytes);
  }
  bool holds(int byte) const {
    return std::ranges::all_of(blocks, [&](const std::byte* block) {
      return std::count(block, block + kBytes, std::byte(byte)) == kBytes;
    });
  }
};

TEST_F(RegionTest, GivesItsMemoryBackAndKeepsWhatItIsAskedTo) {
  int byte = 0;
  for (const bool keeps : {true, true, false, true}) {
    fill(++byte);
    for (int repeat = 0; repeat < 2; ++repeat) region.pause(keeps);
    EXPECT_EQ(stand_in().used_bytes, 0);
    std::thread([&] { region.resume(); }).join();  // With no context current.
    EXPECT_TRUE(holds(keeps ? byte : 0));
    fill(9);
    region.resume();
    EXPECT_TRUE(holds(9));
  }
}

TEST_F(RegionTest, HoldsNothingAfterAResumeThatIsShortOfMemory) {
  const size_t needed = stand_in().used_bytes;
  fill(7);
  for (const bool late : {false, true}) {
    region.pause(true);
    stand_in() = {.limit_bytes = needed - 1, .runs_short_late = late};
    EXPECT_THROW(region.resume(), UnavailableError);
    ASSERT_EQ(stand_in().used_bytes, 0);
    stand_in().limit_bytes = needed;
    region.resume();
    EXPECT_TRUE(holds(7));
    EXPECT_THROW(region.allocate(1), InputError);
    EXPECT_EQ(stand_in().used_bytes, needed);
  }
}

}  // namespace
}  // namespace warploom::cuda
