#include "cuda/weights.h"

#include <algorithm>

#include "base/error.h"
#include "cuda/gpu.h"
#include "cuda/kernels/gemm.h"

namespace warploom::cuda {
namespace {

constexpr size_t kBufferBytes = 2 << 20;
constexpr int kMaxThreads = 16;
constexpr int kMaxInputs = kBufferBytes / 2 / kGateRows;

// Where a source's row goes: a gated weight alternates kGateRows of each half.
int packed_row(const LinearSource& source, int row) {
  if (!source.gated) return row;
  const int half = source.weight.rows / 2;
  return row % half / kGateRows * 2 * kGateRows + row / half * kGateRows + row % kGateRows;
}

}  // namespace

WeightLoader::WeightLoader(DType dtype, int threads)
    : dtype_(dtype), pool_(std::min(threads, kMaxThreads)), lanes_(pool_.threads()) {}

PackedLinear WeightLoader::load(const LinearSource& source) {
  const MatrixSource& weight = source.weight;
  const int halves = source.gated ? 2 : 1;
  const int outputs = weight.rows / halves;
  if (weight.cols % 8 != 0 || weight.cols > kMaxInputs || (source.gated && outputs % 8 != 0)) {
    throw InputError(
        "the GPU needs hidden and MLP widths that are multiples of 8, up to {}, and a weight is {} "
        "by {}; pass --device cpu",
        kMaxInputs, outputs, weight.cols);
  }
  const size_t row_bytes = weight.cols * size_of(dtype_);
  PackedLinear packed{
      {weight.cols, outputs}, dtype_,       weight.rows,
      source.activation,      source.gated, allocate_device(weight.rows * row_bytes)};

  const int chunk_rows = static_cast<int>(kBufferBytes / row_bytes) / kGateRows * kGateRows;
  const int chunks = ceil_div(outputs, chunk_rows);
  pool_.run(halves * chunks, [&](int index, int thread) {
    Gpu::use();
    Lane& lane = lanes_[thread];
    if (!lane.buffer) lane.buffer = allocate_pinned(kBufferBytes);
    const int rows = std::min(chunk_rows, outputs - index % chunks * chunk_rows);
    const int first = index / chunks * outputs + index % chunks * chunk_rows;
    weight.read(first, rows, dtype_, lane.buffer.get());
    const int run_rows = source.gated ? kGateRows : rows;
    const size_t run_bytes = run_rows * row_bytes;
    lane.stream.copy({packed.weight.get() + packed_row(source, first) * row_bytes,
                      halves * run_bytes, lane.buffer.get(), run_bytes, run_bytes,
                      static_cast<size_t>(rows / run_rows)});
    lane.stream.synchronize();
  });

  if (!source.bias.empty()) {
    std::vector<float> bias(round_up(weight.rows, 8));
    for (int row = 0; row < weight.rows; ++row) bias[packed_row(source, row)] = source.bias[row];
    packed.bias = load(bias);
  }
  return packed;
}

DeviceMemory WeightLoader::load(std::span<const float> values) {
  DeviceMemory memory = allocate_device(values.size_bytes());
  lanes_[0].stream.upload(memory.get(), values.data(), values.size_bytes());
  lanes_[0].stream.synchronize();
  return memory;
}

}  // namespace warploom::cuda
