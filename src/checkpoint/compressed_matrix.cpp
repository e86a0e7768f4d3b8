#include "checkpoint/compressed_matrix.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <vector>

#include "base/error.h"
#include "checkpoint/rounding.h"

namespace warploom {
namespace {

constexpr int kTaskRows = 32;
constexpr size_t kWordBytes = 4;
constexpr size_t kWordNibbles = 8;

// Returns the scale, which is not finite if a value is not.
float round_to_8_bits(std::span<float> values, const CompressedScheme& scheme, uint8_t* codes) {
  int32_t bits = 0;  // As integers, magnitudes keep their order, and NaN comes last.
  for (const float value : values)
    bits = std::max(bits, std::bit_cast<int32_t>(value) & 0x7fffffff);
  const auto largest = std::bit_cast<float>(bits);
  if (!std::isfinite(largest)) return largest;
  const bool float8 = scheme.quantization == Quantization::kFloat8;
  const float scale = portable_scale(float8 ? float8_scale(largest) : int8_scale(largest));
  for (float& value : values) value /= scale;
  if (float8) {
    convert(values.data(), DType::kFloat32, codes, DType::kFloat8, values.size());
    return scale;
  }
  const int offset = scheme.packed ? 128 : 0;
  for (const float value : values) {
    const float rounded = (std::clamp(value, -kLargestInt8, kLargestInt8) + 0x1.8p23F) - 0x1.8p23F;
    *codes++ = static_cast<uint8_t>(static_cast<int>(rounded) + offset);
  }
  return scale;
}

class Compressor {
 public:
  Compressor(const std::string& name, const MatrixSource& source, const CompressedScheme& scheme,
             DType scales_dtype)
      : name_(name),
        source_(source),
        scheme_(scheme),
        scales_dtype_(scales_dtype),
        rows_(source.rows),
        cols_(source.cols),
        row_bytes_(scheme.packed ? round_up(cols_, kWordBytes) : cols_) {
    if (scheme.quantization != Quantization::kInt4) return;
    source_ = rounded_to_int4(source, {source.cols, scheme.group},
                              scheme.symmetric ? Int4Zeros::kMiddle : Int4Zeros::kFitted);
    row_bytes_ = cols_ / 2;
    groups_ = cols_ / scheme.group;
  }

  std::vector<PlannedTensor> tensors() const {
    const char* dtype = scales_dtype_ == DType::kFloat32   ? "F32"
                        : scales_dtype_ == DType::kFloat16 ? "F16"
                                                           : "BF16";
    const size_t bytes = rows_ * row_bytes_;
    std::vector<PlannedTensor> planned;
    if (scheme_.packed) {
      planned.push_back({name_ + "_shape", "I64", {2}, 2 * sizeof(uint64_t)});
      planned.push_back({name_ + "_packed", "I32", {rows_, row_bytes_ / kWordBytes}, bytes});
    } else {
      const bool float8 = scheme_.quantization == Quantization::kFloat8;
      planned.push_back({name_, float8 ? "F8_E4M3" : "I8", {rows_, cols_}, bytes});
    }
    if (!scheme_.symmetric) {
      const size_t words = ceil_div(rows_, kWordNibbles);
      planned.push_back(
          {name_ + "_zero_point", "I32", {words, groups_}, words * groups_ * kWordBytes});
    }
    planned.push_back(
        {name_ + "_scale", dtype, {rows_, groups_}, rows_ * groups_ * size_of(scales_dtype_)});
    return planned;
  }

  void write(ThreadPool& threads, const ByteSink& sink) const {
    std::vector<uint8_t> codes(rows_ * row_bytes_);
    std::vector<float> scales(rows_ * groups_);
    std::vector<uint8_t> zeros(scales.size());
    threads.run(ceil_div(source_.rows, kTaskRows), [&](int task, int) {
      const int first = task * kTaskRows;
      read(first, std::min(kTaskRows, source_.rows - first), &codes[first * row_bytes_],
           &scales[first * groups_], &zeros[first * groups_]);
    });
    if (!std::ranges::all_of(scales, [](float scale) { return std::isfinite(scale); })) {
      throw InputError("{} has a value that is not finite; download or train the model again",
                       name_);
    }
    const auto put = [&](const auto& values) { sink(std::as_bytes(std::span(values))); };
    if (scheme_.packed) put(std::array<uint64_t, 2>{rows_, cols_});
    put(codes);
    if (!scheme_.symmetric) put(packed_zeros(zeros));
    std::vector<std::byte> narrow(scales.size() * size_of(scales_dtype_));
    convert(scales.data(), DType::kFloat32, narrow.data(), scales_dtype_, scales.size());
    put(narrow);
  }

 private:
  void read(int first, int rows, uint8_t* codes, float* scales, uint8_t* zeros) const {
    if (scheme_.quantization == Quantization::kInt4) {
      return source_.int4.read(first, rows, codes, scales, zeros);
    }
    std::vector<float> values(rows * cols_);
    source_.read(first, rows, DType::kFloat32, values.data());
    for (int row = 0; row < rows; ++row) {
      scales[row] =
          round_to_8_bits({&values[row * cols_], cols_}, scheme_, codes + row * row_bytes_);
    }
  }

  std::vector<uint32_t> packed_zeros(const std::vector<uint8_t>& zeros) const {
    std::vector<uint32_t> words(ceil_div(rows_, kWordNibbles) * groups_);
    for (size_t row = 0; row < rows_; ++row) {
      for (size_t group = 0; group < groups_; ++group) {
        words[row / kWordNibbles * groups_ + group] |= uint32_t{zeros[row * groups_ + group]}
                                                       << (row % kWordNibbles * 4);
      }
    }
    return words;
  }

  std::string name_;
  MatrixSource source_;
  CompressedScheme scheme_;
  DType scales_dtype_;
  size_t rows_;
  size_t cols_;
  size_t row_bytes_;
  size_t groups_ = 1;
};

}  // namespace

PlannedTensors compressed_matrix(const std::string& name, const MatrixSource& source,
                                 const CompressedScheme& scheme, DType scales_dtype,
                                 ThreadPool& threads) {
  const Compressor compressor(name, source, scheme, scales_dtype);
  return {compressor.tensors(),
          [compressor, &threads](const ByteSink& sink) { compressor.write(threads, sink); }};
}

}  // namespace warploom
