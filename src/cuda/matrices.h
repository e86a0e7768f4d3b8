// Activations on the GPU: the layout of their codes, work on their rows, and host copies.
#pragma once

#include <span>
#include <vector>

#include "backend/backend.h"
#include "cuda/kernels/rows.h"
#include "cuda/stream.h"

namespace warploom::cuda {

inline constexpr int kStrideMultiple = 64;  // Rows start on 128 bytes.

// The strides follow from the matrix's shape alone.
DeviceCodes codes_of(const Matrix& matrix);
size_t code_count(const Matrix& matrix);
size_t scale_count(const Matrix& matrix);  // Enough for either scaling.

inline void* content_of(const Matrix& matrix) {
  return matrix.codes.data != nullptr ? matrix.codes.data : matrix.data;
}

// For a kernel that gives a row a block. Throws InputError if it is too wide.
int threads_for_row(const Matrix& matrix);

// Makes the matrix's codes from its data. `rows` is in device memory; null stands for `max_rows`.
void launch_quantize(Stream& stream, const int32_t* rows, int max_rows, const Matrix& matrix);

// As in Backend. `rows` and `step` are in device memory.
NormParams norm_params(const int32_t* rows, const Norm& norm, const Matrix& in, const Matrix& out);
void launch_normalize(Stream& stream, const int32_t* rows, int max_rows, const Norm& norm,
                      const Matrix& in, const Matrix& out);
void launch_add_normalized(Stream& stream, const int32_t* rows, int max_rows, const Norm& norm,
                           const Matrix& branch, const float* scale, const Matrix& sum);
void launch_multiply(Stream& stream, const int32_t* rows, int max_rows, const Matrix& in,
                     Factors kind, const Matrix& factors, const Matrix& out);
void launch_cap(Stream& stream, const int32_t* rows, int max_rows, float cap, const Matrix& logits);
void launch_rotary_angles(Stream& stream, const DeviceStep* step, int max_rows,
                          const Rotary& rotary, const Matrix& angles);

// As in Backend. Both wait for the stream.
void write_matrix(Stream& stream, const Matrix& matrix, std::span<const float> values);
std::vector<float> read_matrix(Stream& stream, const Matrix& matrix, int rows);

}  // namespace warploom::cuda
