#include "checkpoint/mxfp4_weights.h"

#include <algorithm>
#include <cstring>
#include <functional>
#include <numeric>
#include <string>
#include <utility>
#include <vector>

#include "base/error.h"
#include "base/excerpt.h"

namespace warploom {
namespace {

void check_bytes(const std::string& name, const StoredTensor& stored,
                 const std::vector<uint64_t>& shape) {
  const uint64_t bytes = std::reduce(shape.begin(), shape.end(), uint64_t{1}, std::multiplies());
  if (stored.dtype_name == "U8" && stored.shape == shape && stored.bytes.size() == bytes) return;
  throw InputError(
      "{}: {} is {} [{}] in {} bytes, but config.json calls for U8 [{}]; check that config.json "
      "and "
      "the weights come from the same model",
      stored.path.string(), name, excerpt(stored.dtype_name), fmt::join(stored.shape, ", "),
      stored.bytes.size(), fmt::join(shape, ", "));
}

// The rows of one part, in either tensor.
class PartRows {
 public:
  PartRows(StoredTensor stored, const TensorPart& part, size_t rows, size_t row_bytes)
      : stored_(std::move(stored)),
        row_bytes_(row_bytes),
        stride_(row_bytes * part.period),
        start_(stride_ * rows * part.slice + row_bytes * part.phase) {}

  void read(size_t first_row, size_t rows, uint8_t* out) const {
    if (rows == 0) return;
    const auto bytes =
        stored_.bytes.subspan(start_ + first_row * stride_, (rows - 1) * stride_ + row_bytes_);
    for (size_t row = 0; row < rows; ++row) {
      std::memcpy(out + row * row_bytes_, &bytes[row * stride_], row_bytes_);
    }
    stored_.release(bytes);
  }

 private:
  StoredTensor stored_;
  size_t row_bytes_;
  size_t stride_;
  size_t start_;
};

uint8_t largest_of(const uint8_t* bytes, size_t count) {
  uint8_t largest = 0;
  for (size_t i = 0; i < count; ++i) largest = std::max(largest, bytes[i]);
  return largest;
}

}  // namespace

MatrixSource mx_matrix(int rows, int cols, decltype(MatrixSource::read_mx) read_mx) {
  const size_t width = cols;
  const auto read = [width, read_mx](int first_row, int count, DType dtype, void* out) {
    std::vector<uint8_t> codes(count * width / 2);
    std::vector<uint8_t> exponents(count * width / kMxBlock);
    read_mx(first_row, count, codes.data(), exponents.data());
    std::vector<float> values(width);
    for (size_t start = 0; start < count * width; start += width) {
      for (size_t i = start; i < start + width; ++i) {
        values[i - start] = mx_value(codes[i / 2] >> (i % 2 * 4), exponents[i / kMxBlock]);
      }
      convert(values.data(), DType::kFloat32, static_cast<std::byte*>(out) + start * size_of(dtype),
              dtype, width);
    }
  };
  return {.rows = rows, .cols = cols, .read = read, .read_mx = std::move(read_mx)};
}

MatrixSource stored_mx_matrix(const TensorSpec& tensor, const StoredTensor& codes,
                              const StoredTensor& exponents) {
  if (tensor.cols % kMxBlock != 0) {
    throw InputError(
        "{}: {}{} is in MXFP4, whose rows are multiples of {}, but config.json calls for {}; check "
        "that config.json and the weights come from the same model",
        codes.path.string(), tensor.name, kMxCodesSuffix, kMxBlock, tensor.cols);
  }
  const TensorPart part = tensor.part.value_or(TensorPart{});
  const uint64_t slices = part.slices;
  const uint64_t outputs = static_cast<uint64_t>(tensor.rows) * part.period;
  const uint64_t blocks = tensor.cols / kMxBlock;
  check_bytes(tensor.name + kMxCodesSuffix, codes, {slices, outputs, blocks, kMxBlock / 2});
  check_bytes(tensor.name + kMxExponentsSuffix, exponents, {slices, outputs, blocks});

  const PartRows code_rows(codes, part, tensor.rows, tensor.cols / 2);
  const PartRows exponent_rows(exponents, part, tensor.rows, blocks);
  const std::string origin =
      fmt::format("{}: {}{}", exponents.path.string(), tensor.name, kMxExponentsSuffix);
  const auto read_mx = [=](int first_row, int rows, uint8_t* codes_out, uint8_t* exponents_out) {
    code_rows.read(first_row, rows, codes_out);
    exponent_rows.read(first_row, rows, exponents_out);
    const int largest = largest_of(exponents_out, rows * blocks);
    if (largest <= kLargestMxExponent) return;
    throw InputError(
        "{} holds {} for expert {}, but above {} a weight is not finite; download or quantize the "
        "model again",
        origin, largest, part.slice, kLargestMxExponent);
  };
  return mx_matrix(tensor.rows, tensor.cols, read_mx);
}

}  // namespace warploom
