#include "cpu/matrices.h"

#include <algorithm>

#include "base/math.h"

namespace warploom::cpu {
namespace {

// An odd number of lines keeps the rows of a tile in different sets of the cache. The padding is
// never written, so the padding of a weight's depth meets zeros.
int stride_for(int cols, size_t value_bytes) {
  const int line = 64 / static_cast<int>(value_bytes);
  return (ceil_div(cols, line) | 1) * line;
}

}  // namespace

void* Matrices::take(size_t bytes) {
  bytes_ += bytes;
  return memory_.emplace_back(bytes, HostMemory::Pages::kSmall).data();
}

void Matrices::discard() {
  for (HostMemory& memory : memory_) memory.discard();
}

Matrix Matrices::allocate(int rows, int cols, DType dtype) {
  const int stride = stride_for(cols, size_of(dtype));
  return {take(size_of(dtype) * stride * (rows + kSpareRows)), dtype, rows, cols, stride};
}

Matrix Matrices::allocate_codes(int rows, int cols, Quantization quantization) {
  const int stride = stride_for(cols, 1);
  const size_t values = static_cast<size_t>(stride) * (rows + kSpareRows);
  const size_t code_bytes = quantization == Quantization::kInt8 ? 1 : size_of(kernels_.input_dtype);
  Matrix matrix{take(sizeof(float) * values), DType::kFloat32, rows, cols, stride};
  matrix.codes = {quantization, Scaling::kBlocks, take(code_bytes * values),
                  static_cast<float*>(take(sizeof(InputBlock) * values / kInt8Block))};
  return matrix;
}

Matrix Matrices::with_codes(const Matrix& matrix, Quantization quantization, Scaling scaling) {
  Matrix& form = quantized_[{matrix.data, quantization}];
  if (form.data == nullptr) form = allocate_codes(matrix.rows, matrix.cols, quantization);
  form.codes.scaling = scaling;
  return form;
}

void Matrices::write(const Matrix& matrix, std::span<const float> values) const {
  const auto cols = static_cast<size_t>(matrix.cols);
  for (int row = 0; row * cols < values.size(); ++row) {
    convert(&values[row * cols], DType::kFloat32, rows_from(matrix, row).data, matrix.dtype, cols);
    if (matrix.codes.data != nullptr) kernels_.quantize_row(matrix, row);
  }
}

std::vector<float> Matrices::read(const Matrix& matrix, int rows) const {
  const Codes& codes = matrix.codes;
  const bool int8 = codes.quantization == Quantization::kInt8;
  void* data = codes.data != nullptr ? codes.data : matrix.data;
  const DType dtype = codes.data != nullptr ? kernels_.input_dtype : matrix.dtype;
  const size_t cols = matrix.cols;
  const size_t stride = matrix.stride;
  std::vector<float> values(rows * cols);
  for (int row = 0; row < rows; ++row) {
    float* to = &values[row * cols];
    if (int8) {
      std::copy_n(static_cast<const int8_t*>(data) + row * stride, cols, to);
    } else {
      convert(static_cast<std::byte*>(data) + size_of(dtype) * row * stride, dtype, to,
              DType::kFloat32, cols);
    }
    if (codes.data == nullptr) continue;
    const auto* blocks = reinterpret_cast<InputBlock*>(codes.scales) + row * stride / kInt8Block;
    for (size_t i = 0; i < cols; ++i) to[i] *= blocks[i / (int8 ? kInt8Block : kFloat8Block)].scale;
  }
  return values;
}

}  // namespace warploom::cpu
