#pragma once

#include <cstddef>
#include <map>
#include <span>
#include <utility>
#include <vector>

#include "base/os.h"
#include "cpu/kernels.h"

namespace warploom::cpu {

inline float* row_floats(const Matrix& matrix, int row) {
  return static_cast<float*>(matrix.data) + ptrdiff_t{matrix.stride} * row;
}

// A view from row `first` on, without codes.
inline Matrix rows_from(const Matrix& matrix, int first) {
  return {static_cast<std::byte*>(matrix.data) + size_of(matrix.dtype) * matrix.stride * first,
          matrix.dtype, matrix.rows - first, matrix.cols, matrix.stride};
}

// Activations in the kernels' layout. On small pages, so that only what steps touch is resident.
class Matrices {
 public:
  explicit Matrices(const Kernels& kernels) : kernels_(kernels) {}

  Matrix allocate(int rows, int cols, DType dtype);
  Matrix allocate_codes(int rows, int cols, Quantization quantization);
  // The same memory for every call with this matrix and quantization.
  Matrix with_codes(const Matrix& matrix, Quantization quantization, Scaling scaling);

  // As Backend's.
  void write(const Matrix& matrix, std::span<const float> values) const;
  std::vector<float> read(const Matrix& matrix, int rows) const;

  size_t bytes() const { return bytes_; }
  void discard();  // All become zeros, and take no memory until they are written.

 private:
  void* take(size_t bytes);

  const Kernels& kernels_;
  std::vector<HostMemory> memory_;
  std::map<std::pair<const void*, Quantization>, Matrix> quantized_;
  size_t bytes_ = 0;
};

}  // namespace warploom::cpu
