#include "cuda/matrices.h"

#include <fmt/format.h>

#include "base/error.h"

namespace warploom::cuda {
namespace {

// Dense floats of [rows, cols], from a device array whose rows are `stride` elements apart.
std::vector<float> download(Stream& stream, const void* data, DType dtype, size_t rows, size_t cols,
                            size_t stride) {
  const size_t size = size_of(dtype);
  std::vector<float> values(rows * cols);
  std::vector<std::byte> bytes(values.size() * size);
  stream.copy({bytes.data(), cols * size, data, stride * size, cols * size, rows});
  stream.synchronize();
  convert(bytes.data(), dtype, values.data(), DType::kFloat32, values.size());
  return values;
}

}  // namespace

DeviceCodes codes_of(const Matrix& matrix) {
  return {static_cast<uint8_t*>(matrix.codes.data), matrix.codes.scales,
          round_up(matrix.cols, kFloat8Block), round_up(matrix.rows, 16),
          matrix.codes.scaling == Scaling::kRows};
}

size_t code_count(const Matrix& matrix) {
  return static_cast<size_t>(matrix.rows) * codes_of(matrix).stride;
}

size_t scale_count(const Matrix& matrix) {
  return static_cast<size_t>(codes_of(matrix).scale_stride) * ceil_div(matrix.cols, kFloat8Block);
}

int threads_for_row(const Matrix& matrix) {
  if (matrix.cols > kMaxRowWidth) {
    throw InputError("the GPU takes a hidden size up to {}, not {}; pass --device cpu",
                     kMaxRowWidth, matrix.cols);
  }
  return row_threads(matrix.cols);
}

void launch_quantize(Stream& stream, const int32_t* rows, int max_rows, const Matrix& matrix) {
  stream.launch(fmt::format("quantize_{}", name_of(matrix.dtype)), {max_rows, kQuantizeThreads},
                QuantizeParams{rows, matrix.data, matrix.stride, matrix.cols, codes_of(matrix)});
}

NormParams norm_params(const int32_t* rows, const Norm& norm, const Matrix& in, const Matrix& out) {
  return {.rows = rows,
          .in = in.data,
          .out = out.data,
          .codes = codes_of(out),
          .weight = norm.weight,
          .bias = norm.bias,
          .in_stride = in.stride,
          .out_stride = out.stride,
          .width = out.cols,
          .epsilon = norm.epsilon,
          .subtract_mean = norm.kind == Norm::Kind::kLayer};
}

void launch_normalize(Stream& stream, const int32_t* rows, int max_rows, const Norm& norm,
                      const Matrix& in, const Matrix& out) {
  stream.launch(fmt::format("normalize_{}", name_of(in.dtype)), {max_rows, threads_for_row(out)},
                norm_params(rows, norm, in, out));
}

void launch_add_normalized(Stream& stream, const int32_t* rows, int max_rows, const Norm& norm,
                           const Matrix& branch, const float* scale, const Matrix& sum) {
  stream.launch(fmt::format("add_normalized_{}", name_of(sum.dtype)),
                {max_rows, threads_for_row(sum)},
                AddNormalizedParams{norm_params(rows, norm, branch, sum), scale});
}

void launch_multiply(Stream& stream, const int32_t* rows, int max_rows, const Matrix& in,
                     Factors kind, const Matrix& factors, const Matrix& out) {
  stream.launch(fmt::format("multiply_{}", name_of(in.dtype)), {max_rows, threads_for_row(out)},
                MultiplyParams{rows, in.data, factors.data, out.data, in.stride, factors.stride,
                               out.stride, out.cols, kind == Factors::kSigmoidOfFirst});
  if (out.codes.data != nullptr) launch_quantize(stream, rows, max_rows, out);
}

void launch_cap(Stream& stream, const int32_t* rows, int max_rows, float cap,
                const Matrix& logits) {
  stream.launch("cap_values", {max_rows * ceil_div(logits.stride, 4 * kCapThreads), kCapThreads},
                CapParams{rows, static_cast<float*>(logits.data), logits.stride, cap});
}

void launch_rotary_angles(Stream& stream, const DeviceStep* step, int max_rows,
                          const Rotary& rotary, const Matrix& angles) {
  stream.launch("rotary_angles", {max_rows, angles.cols / 2},
                RotaryAnglesParams{step, rotary.frequencies, static_cast<float*>(angles.data),
                                   angles.stride, rotary.scale});
}

void write_matrix(Stream& stream, const Matrix& matrix, std::span<const float> values) {
  const size_t size = size_of(matrix.dtype);
  const size_t rows = values.size() / matrix.cols;
  std::vector<std::byte> bytes(values.size() * size);
  convert(values.data(), DType::kFloat32, bytes.data(), matrix.dtype, values.size());
  stream.copy({matrix.data, matrix.stride * size, bytes.data(), matrix.cols * size,
               matrix.cols * size, rows});
  if (matrix.codes.data != nullptr)
    launch_quantize(stream, nullptr, static_cast<int>(rows), matrix);
  stream.synchronize();
}

std::vector<float> read_matrix(Stream& stream, const Matrix& matrix, int rows) {
  const DeviceCodes codes = codes_of(matrix);
  if (codes.data == nullptr) {
    return download(stream, matrix.data, matrix.dtype, rows, matrix.cols, matrix.stride);
  }
  const int run = codes.by_rows ? matrix.cols : kFloat8Block;
  const std::vector<float> scales = download(stream, codes.scales, DType::kFloat32,
                                             ceil_div(matrix.cols, run), rows, codes.scale_stride);
  std::vector<float> values =
      download(stream, codes.data, DType::kFloat8, rows, matrix.cols, codes.stride);
  for (size_t i = 0; i < values.size(); ++i) {
    values[i] *= scales[i % matrix.cols / run * rows + i / matrix.cols];
  }
  return values;
}

}  // namespace warploom::cuda
