#include "checkpoint/float8_weights.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <memory>
#include <utility>

#include "base/error.h"
#include "base/excerpt.h"
#include "base/math.h"

namespace warploom {
namespace {

using Sizes = std::vector<uint64_t>;

std::vector<float> scale_values(const std::string& name, const StoredTensor& stored, size_t count) {
  std::vector<float> values(count);
  // UE8M0 is a bare exponent. Writers that lack the dtype store it as bytes.
  const bool exponents = stored.dtype_name == "F8_E8M0" || stored.dtype_name == "U8";
  if (exponents && stored.bytes.size() == count) {
    std::ranges::transform(stored.bytes, values.begin(), [](std::byte exponent) {
      return exponent == std::byte{0xff} ? std::numeric_limits<float>::quiet_NaN()
                                         : std::ldexp(1.0F, std::to_integer<int>(exponent) - 127);
    });
  } else if (stored.dtype && stored.dtype != DType::kFloat8) {
    convert(stored.bytes.data(), *stored.dtype, values.data(), DType::kFloat32, count);
  } else {
    throw InputError(
        "{}: {} is stored as {} bytes of {}; use a version of the model whose scales are F32, "
        "BF16, F16 or F8_E8M0",
        stored.path.string(), name, stored.bytes.size(), excerpt(stored.dtype_name));
  }
  const auto bad =
      std::ranges::find_if(values, [](float scale) { return !std::isfinite(scale) || scale < 0; });
  if (bad != values.end()) {
    throw InputError(
        "{}: value {} of {} is {}, but a scale must be finite and not negative; download or "
        "quantize the model again",
        stored.path.string(), bad - values.begin(), name, *bad);
  }
  return values;
}

class ScaledReader {
 public:
  ScaledReader(MatrixSource codes, WeightScales scales)
      : codes_(std::move(codes)), scales_(std::move(scales)) {}

  float scale(int row, int block) const {
    if (scales_.scaling == Scaling::kRows) return scales_.values[row];
    return scales_.values[row / kFloat8Block * ceil_div(codes_.cols, kFloat8Block) + block];
  }

  void read(int first_row, int rows, DType dtype, std::byte* out) const {
    if (dtype == DType::kFloat8) return codes_.read(first_row, rows, dtype, out);
    constexpr int kChunkRows = 64;
    const int cols = codes_.cols;
    std::vector<Float8> codes(static_cast<size_t>(std::min(rows, kChunkRows)) * cols);
    std::vector<float> values(cols);
    for (int i = 0; i < rows; ++i, out += cols * size_of(dtype)) {
      if (i % kChunkRows == 0) {
        codes_.read(first_row + i, std::min(rows - i, kChunkRows), DType::kFloat8, codes.data());
      }
      convert(&codes[i % kChunkRows * cols], DType::kFloat8, values.data(), DType::kFloat32, cols);
      for (int first = 0; first < cols; first += kFloat8Block) {
        const float factor = scale(first_row + i, first / kFloat8Block);
        const int end = std::min(first + kFloat8Block, cols);
        for (int col = first; col < end; ++col) values[col] *= factor;
      }
      convert(values.data(), DType::kFloat32, out, dtype, cols);
    }
  }

 private:
  MatrixSource codes_;
  WeightScales scales_;
};

}  // namespace

WeightScales read_scales(const std::string& name, const StoredTensor& stored, int rows, int cols) {
  const auto height = static_cast<uint64_t>(rows);
  const auto down = static_cast<uint64_t>(ceil_div(rows, kFloat8Block));
  const auto across = static_cast<uint64_t>(ceil_div(cols, kFloat8Block));
  const Sizes& shape = stored.shape;
  if (shape == Sizes{down, across} || shape == Sizes{down, 1, across, 1}) {
    return {Scaling::kBlocks, scale_values(name, stored, down * across)};
  }
  if (shape == Sizes{height} || shape == Sizes{height, 1}) {
    return {Scaling::kRows, scale_values(name, stored, height)};
  }
  if (std::ranges::all_of(shape, [](uint64_t size) { return size == 1; })) {
    return {Scaling::kRows, std::vector(height, scale_values(name, stored, 1).front())};
  }
  throw InputError(
      "{}: {} has shape [{}], but a weight of [{}, {}] takes one scale, [{}, 1] by rows or "
      "[{}, {}] by blocks of 128 by 128; use a version of the model that is scaled so",
      stored.path.string(), name, fmt::join(shape, ", "), rows, cols, rows, down, across);
}

MatrixSource scaled_matrix(MatrixSource codes, WeightScales scales) {
  MatrixSource source{.rows = codes.rows, .cols = codes.cols, .scaling = scales.scaling};
  const auto reader = std::make_shared<const ScaledReader>(std::move(codes), std::move(scales));
  source.read = [reader](int first_row, int rows, DType dtype, void* out) {
    reader->read(first_row, rows, dtype, static_cast<std::byte*>(out));
  };
  source.scale = [reader](int row, int block) { return reader->scale(row, block); };
  return source;
}

}  // namespace warploom
