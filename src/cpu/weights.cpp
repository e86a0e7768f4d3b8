#include "cpu/weights.h"

#include <algorithm>
#include <cstring>

#include "base/half.h"
#include "base/math.h"

namespace warploom::cpu {
namespace {

// From `rows` dense rows to their places in a panel `width` outputs wide.
template <size_t kGroupBytes>
void interleave(const std::byte* from, int rows, size_t row_bytes, std::byte* to, int width) {
  for (size_t offset = 0; offset < row_bytes; offset += kGroupBytes, to += width * kGroupBytes) {
    const size_t bytes = row_bytes - offset;
    for (int row = 0; row < rows; ++row) {
      const std::byte* group = from + row * row_bytes + offset;
      if (bytes >= kGroupBytes) {
        std::memcpy(to + row * kGroupBytes, group, kGroupBytes);
      } else {
        std::memcpy(to + row * kGroupBytes, group, bytes);
      }
    }
  }
}

template <typename T>
void add_interleaved(const PackedLinear& weight, int row, int width, int group, float* out) {
  const T* from = reinterpret_cast<const T*>(weight.weights) +
                  ptrdiff_t{row / width} * width * weight.depth + ptrdiff_t{row % width} * group;
  for (int i = 0; i < weight.inputs; from += ptrdiff_t{width} * group) {
    for (int j = 0; j < group && i < weight.inputs; ++j) out[i++] += to_float(from[j]);
  }
}

}  // namespace

Weights::Weights(DType dtype, const Kernels& kernels)
    : dtype_(dtype), lanes_(kernels.lanes), group_(kernels.group) {}

std::byte* Weights::take(size_t bytes) {
  bytes = round_up<size_t>(bytes, 64);
  if (bytes > unused_.size()) {
    // Arenas double, since each leaves part of a huge page resident and unused.
    constexpr size_t kFirstArenaBytes = size_t{64} << 20;
    const HostMemory& arena =
        arenas_.emplace_back(std::max({bytes, bytes_, kFirstArenaBytes}), HostMemory::Pages::kHuge);
    unused_ = {arena.data(), arena.size()};
  }
  std::byte* taken = unused_.data();
  unused_ = unused_.subspan(bytes);
  bytes_ += bytes;
  return taken;
}

const float* Weights::pack_floats(std::span<const float> values) {
  auto* packed = reinterpret_cast<float*>(take(values.size_bytes()));
  std::ranges::copy(values, packed);
  return packed;
}

const PackedLinear& Weights::pack(const LinearSource& source, ThreadPool& pool) {
  // The source's rows are one part, or a gate and an up projection that share every panel.
  const int parts = source.gated ? 2 : 1;
  const int width = 2 * lanes_;
  const int part_width = width / parts;

  PackedLinear packed;
  packed.inputs = source.weight.cols;
  packed.outputs = source.weight.rows / parts;
  packed.panels = ceil_div(packed.outputs, part_width);
  packed.depth = round_up(packed.inputs, group_);
  packed.activation = source.activation;
  packed.gated = source.gated;

  if (!source.bias.empty()) {
    std::vector<float> bias(static_cast<size_t>(packed.panels) * width);
    for (int row = 0; row < source.weight.rows; ++row) {
      const int output = row % packed.outputs;
      const int column = row / packed.outputs * part_width + output % part_width;
      bias[output / part_width * width + column] = source.bias[row];
    }
    packed.bias = pack_floats(bias);
  }

  const size_t group_bytes = size_of(dtype_) * group_;
  const size_t row_bytes = size_of(dtype_) * packed.inputs;
  const size_t panel_bytes = size_of(dtype_) * packed.depth * width;
  std::byte* weights = take(panel_bytes * packed.panels);
  packed.weights = weights;

  constexpr size_t kTaskBytes = size_t{256} << 10;
  const int task_rows = static_cast<int>(ceil_div(kTaskBytes, panel_bytes)) * part_width;
  const auto place = group_bytes == 2 ? interleave<2> : interleave<4>;
  std::vector<std::vector<std::byte>> buffers(pool.threads());
  pool.run(ceil_div(packed.outputs, task_rows), [&](int task, int thread) {
    const int first = task * task_rows;
    const int rows = std::min(task_rows, packed.outputs - first);
    std::vector<std::byte>& dense = buffers[thread];
    dense.resize(rows * row_bytes);
    for (int part = 0; part < parts; ++part) {
      source.weight.read(part * packed.outputs + first, rows, dtype_, dense.data());
      for (int row = 0; row < rows; row += part_width) {
        std::byte* panel = weights + (first + row) / part_width * panel_bytes;
        place(dense.data() + row * row_bytes, std::min(part_width, rows - row), row_bytes,
              panel + group_bytes * part * part_width, width);
      }
    }
  });
  return linears_.emplace_back(packed);
}

void Weights::add_row(const PackedLinear& weight, int row, float* out) const {
  switch (dtype_) {
    case DType::kFloat32:
      return add_interleaved<float>(weight, row, 2 * lanes_, group_, out);
    case DType::kFloat16:
      return add_interleaved<Float16>(weight, row, 2 * lanes_, group_, out);
    case DType::kBFloat16:
      return add_interleaved<BFloat16>(weight, row, 2 * lanes_, group_, out);
  }
}

}  // namespace warploom::cpu
