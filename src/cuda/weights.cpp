#include "cuda/weights.h"

#include <algorithm>
#include <cstring>

#include "base/error.h"
#include "cuda/gpu.h"
#include "cuda/kernels/gemm.h"
#include "cuda/matrices.h"

namespace warploom::cuda {
namespace {

constexpr size_t kBufferBytes = 2 << 20;
constexpr int kMaxThreads = 16;
constexpr int kMaxInputs = kBufferBytes / 2 / (2 * kGateRows);

int halves_of(const LinearSource& source) { return source.gated ? 2 : 1; }

// The source's row that goes here: a gated weight alternates kGateRows of each half.
int source_row(const LinearSource& source, int row) {
  if (!source.gated) return row;
  const int group = row / kGateRows;
  return group % 2 * (source.weight.rows / 2) + group / 2 * kGateRows + row % kGateRows;
}

void check_supported(const LinearSource& source) {
  const MatrixSource& weight = source.weight;
  const int outputs = weight.rows / halves_of(source);
  if (source.quantization == Quantization::kInt8) {
    throw InputError("the GPU does not run int8; pass --quantization fp8 or --device cpu");
  }
  if (weight.cols % 8 != 0 || weight.cols > kMaxInputs || (source.gated && outputs % 8 != 0)) {
    throw InputError(
        "the GPU needs hidden and MLP widths that are multiples of 8, up to {}, and a weight is {} "
        "by {}; pass --device cpu",
        kMaxInputs, outputs, weight.cols);
  }
  if (source.gated && weight.scaling == Scaling::kBlocks && weight.rows % kScaleRunRows != 0) {
    throw InputError(
        "with block scales, the GPU needs an MLP width that is a multiple of {}, not {}; pass "
        "--device cpu",
        kScaleRunRows / 2, outputs);
  }
}

// value_of(source's row) for each packed row, and the zeros that a last tile reads.
template <typename ValueOf>
std::vector<float> for_each_row(const LinearSource& source, ValueOf value_of) {
  std::vector<float> values(source.weight.rows + kGemmMaxCols);
  for (int row = 0; row < source.weight.rows; ++row)
    values[row] = value_of(source_row(source, row));
  return values;
}

std::vector<RunScales> run_scales(const LinearSource& source) {
  const MatrixSource& weight = source.weight;
  std::vector<RunScales> scales;
  for (int chunk = 0; chunk < ceil_div(weight.cols, kFloat8Block); ++chunk) {
    for (int row = 0; row < weight.rows; row += kScaleRunRows) {
      const int second = source.gated ? row + kGateRows : row;
      scales.push_back({{weight.scale(source_row(source, row), chunk),
                         weight.scale(source_row(source, second), chunk)}});
    }
  }
  return scales;
}

void read_padded(const MatrixSource& weight, int first, int rows, DType dtype, size_t stride_bytes,
                 std::byte* out) {
  const size_t row_bytes = weight.cols * size_of(dtype);
  if (row_bytes == stride_bytes) return weight.read(first, rows, dtype, out);
  for (int row = 0; row < rows; ++row, out += stride_bytes) {
    weight.read(first + row, 1, dtype, out);
    std::memset(out + row_bytes, 0, stride_bytes - row_bytes);
  }
}

}  // namespace

WeightLoader::WeightLoader(DType dtype, int threads)
    : dtype_(dtype), pool_(std::min(threads, kMaxThreads)), lanes_(pool_.threads()) {}

PackedLinear WeightLoader::load(const LinearSource& source) {
  check_supported(source);
  const MatrixSource& weight = source.weight;
  const bool float8 = source.quantization == Quantization::kFloat8;
  const Scaling scaling = float8 ? std::max(weight.scaling, Scaling::kRows) : Scaling::kNone;
  const DType dtype = float8 ? DType::kFloat8 : dtype_;
  const int stride = round_up(weight.cols, kGemmChunkBytes / static_cast<int>(size_of(dtype)));
  PackedLinear packed{{weight.cols, weight.rows / halves_of(source), source.quantization, scaling},
                      dtype,
                      weight.rows,
                      stride,
                      source.activation,
                      source.gated,
                      source.adds,
                      allocate_device(size_of(dtype) * stride * weight.rows)};
  if (scaling == Scaling::kBlocks) {
    packed.scales = load<RunScales>(run_scales(source));
  } else if (scaling == Scaling::kRows) {
    packed.scales = load<float>(for_each_row(source, [&](int row) {
      return weight.scaling == Scaling::kRows ? weight.scale(row, 0) : 0;  // Or `load_rows` does.
    }));
  }
  if (!source.bias.empty()) {
    packed.bias = load<float>(for_each_row(source, [&](int row) { return source.bias[row]; }));
  }
  load_rows(source, packed);
  return packed;
}

// A 16-bit weight that is to be held in FP8 is quantized on the GPU, a buffer at a time.
void WeightLoader::load_rows(const LinearSource& source, const PackedLinear& packed) {
  const bool quantize = packed.dtype == DType::kFloat8 && source.weight.scaling == Scaling::kNone;
  const DType dtype = quantize ? dtype_ : packed.dtype;
  const size_t row_bytes = packed.stride * size_of(dtype);
  const int halves = halves_of(source);
  const int most_rows = static_cast<int>(kBufferBytes / halves / row_bytes) / kGateRows * kGateRows;

  pool_.run(ceil_div(packed.outputs, most_rows), [&](int index, int thread) {
    Gpu::use();
    Lane& lane = lanes_[thread];
    if (!lane.buffer) lane.buffer = allocate_pinned(kBufferBytes);
    if (quantize && !lane.unquantized) lane.unquantized = allocate_device(kBufferBytes);
    const int first = index * most_rows;  // In each half.
    const int rows = std::min(most_rows, packed.outputs - first);
    const size_t first_packed = size_t{1} * halves * first;
    std::byte* place = packed.weight.get() + first_packed * packed.stride * size_of(packed.dtype);

    const int run_rows = source.gated ? kGateRows : rows;
    const size_t run_bytes = run_rows * row_bytes;
    for (int half = 0; half < halves; ++half) {
      std::byte* buffer = lane.buffer.get() + half * (rows * row_bytes);
      read_padded(source.weight, half * packed.outputs + first, rows, dtype, row_bytes, buffer);
      lane.stream.copy({(quantize ? lane.unquantized.get() : place) + half * run_bytes,
                        halves * run_bytes, buffer, run_bytes, run_bytes,
                        static_cast<size_t>(rows / run_rows)});
    }
    if (quantize) {
      float* scales = reinterpret_cast<float*>(packed.scales.get()) + first_packed;
      launch_quantize(lane.stream, nullptr, halves * rows,
                      {lane.unquantized.get(),
                       dtype,
                       halves * rows,
                       packed.stride,
                       packed.stride,
                       {Quantization::kFloat8, Scaling::kRows, place, scales}});
    }
    lane.stream.synchronize();
  });
}

DeviceMemory WeightLoader::load_bytes(std::span<const std::byte> bytes) {
  DeviceMemory memory = allocate_device(bytes.size());
  lanes_[0].stream.upload(memory.get(), bytes.data(), bytes.size());
  lanes_[0].stream.synchronize();
  return memory;
}

}  // namespace warploom::cuda
