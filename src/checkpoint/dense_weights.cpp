#include "checkpoint/dense_weights.h"

#include <algorithm>
#include <cstring>
#include <memory>
#include <vector>

#include "base/error.h"
#include "base/excerpt.h"

namespace warploom {
namespace {

// Any row draws on every page of the slice, so it is released once, when the source is dropped.
class TransposedReader {
 public:
  TransposedReader(const TensorSpec& tensor, const StoredTensor& stored)
      : stored_(stored),
        dtype_(dtype_of(tensor, stored)),
        rows_(tensor.rows),
        cols_(tensor.cols),
        part_(tensor.part.value_or(TensorPart{})) {}
  ~TransposedReader() { stored_.release(stored_.bytes); }
  TransposedReader(const TransposedReader&) = delete;
  TransposedReader& operator=(const TransposedReader&) = delete;

  void read(size_t first_row, size_t rows, DType dtype, std::byte* out) const {
    constexpr size_t kBlockRows = 64;
    std::vector<std::byte> column(kBlockRows * part_.period * size_of(dtype));
    for (size_t done = 0; done < rows; done += kBlockRows) {
      const size_t count = std::min(kBlockRows, rows - done);
      for (size_t col = 0; col < cols_; ++col) {
        const size_t first = (col * rows_ + first_row + done) * part_.period;
        convert(&stored_.bytes[first * size_of(dtype_)], dtype_, column.data(), dtype,
                count * part_.period);
        std::byte* top = out + (done * cols_ + col) * size_of(dtype);
        size_of(dtype) == 2 ? scatter<2>(column.data(), count, top)
                            : scatter<4>(column.data(), count, top);
      }
    }
  }

 private:
  template <size_t kBytes>
  void scatter(const std::byte* column, size_t count, std::byte* top) const {
    const size_t row_bytes = cols_ * kBytes;
    const size_t step = part_.period * kBytes;
    column += part_.phase * kBytes;
    for (size_t i = 0; i < count; ++i) std::memcpy(top + i * row_bytes, column + i * step, kBytes);
  }

  StoredTensor stored_;
  DType dtype_;
  size_t rows_;
  size_t cols_;
  TensorPart part_;
};

}  // namespace

DType dtype_of(const TensorSpec& tensor, const StoredTensor& stored) {
  const bool may_be_float8 = tensor.kind == TensorSpec::Kind::kMatrix && !tensor.part;
  if (stored.dtype && (may_be_float8 || stored.dtype != DType::kFloat8)) return *stored.dtype;
  throw InputError(
      "{}: {} is stored as {}; use a version of the model that has it in {}BF16, F16 or F32",
      stored.path.string(), tensor.name, excerpt(stored.dtype_name),
      may_be_float8 ? "F8_E4M3, " : "");
}

MatrixSource dense_matrix(const TensorSpec& tensor, const StoredTensor& stored) {
  const DType from = dtype_of(tensor, stored);
  const size_t cols = tensor.cols;
  return {tensor.rows, tensor.cols, [=](int first_row, int rows, DType dtype, void* out) {
            const size_t total = rows * cols;
            const size_t step = kChunkBytes / size_of(from);
            for (size_t done = 0; done < total; done += step) {
              const size_t count = std::min(step, total - done);
              const auto chunk = stored.bytes.subspan((first_row * cols + done) * size_of(from),
                                                      count * size_of(from));
              convert(chunk.data(), from, static_cast<std::byte*>(out) + done * size_of(dtype),
                      dtype, count);
              stored.release(chunk);
            }
          }};
}

MatrixSource dense_columns(const TensorSpec& tensor, const StoredTensor& stored, Share cols) {
  const DType from = dtype_of(tensor, stored);
  const size_t row_bytes = tensor.cols * size_of(from);
  return {tensor.rows, cols.count, [=](int first_row, int rows, DType dtype, void* out) {
            const auto bytes = stored.bytes.subspan(first_row * row_bytes, rows * row_bytes);
            for (int row = 0; row < rows; ++row) {
              convert(&bytes[row * row_bytes + cols.first * size_of(from)], from,
                      static_cast<std::byte*>(out) + size_of(dtype) * cols.count * row, dtype,
                      cols.count);
            }
            stored.release(bytes);
          }};
}

MatrixSource transposed_matrix(const TensorSpec& tensor, const StoredTensor& stored) {
  const auto reader = std::make_shared<const TransposedReader>(tensor, stored);
  return {tensor.rows, tensor.cols, [reader](int first_row, int rows, DType dtype, void* out) {
            reader->read(first_row, rows, dtype, static_cast<std::byte*>(out));
          }};
}

}  // namespace warploom
