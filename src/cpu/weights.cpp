#include "cpu/weights.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "base/float8.h"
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

// Where a row of the source lies in [panels][blocks][width], at block 0. The source's rows are one
// part, or a gate and an up projection that share every panel.
ptrdiff_t place_of(const PackedLinear& weight, int row, int width, int blocks = 1) {
  const int part_width = weight.gated ? width / 2 : width;
  const int output = row % weight.outputs;
  return ptrdiff_t{output / part_width} * blocks * width + row / weight.outputs * part_width +
         output % part_width;
}

// An INT8 weight, as it is packed.
struct OffsetInt8 {
  uint8_t bits;
};

using warploom::to_float;
float to_float(OffsetInt8 code) { return static_cast<float>(code.bits - kInt8Offset); }

template <typename T>
void add_interleaved(const PackedLinear& weight, int row, int width, float* out) {
  const int group = weight.group;
  const T* from = reinterpret_cast<const T*>(weight.weights) +
                  place_of(weight, row, width, weight.depth / group) * group;
  const ptrdiff_t first_scale = place_of(weight, row, width, weight.scale_blocks);
  for (int i = 0; i < weight.inputs; from += ptrdiff_t{width} * group) {
    const int block = weight.scaling == Scaling::kBlocks ? i / kFloat8Block : 0;
    const float scale = weight.scales != nullptr ? weight.scales[first_scale + block * width] : 1;
    for (int j = 0; j < group && i < weight.inputs; ++j) out[i++] += to_float(from[j]) * scale;
  }
}

bool keeps_codes(const LinearSource& source) {
  return source.quantization == Quantization::kFloat8 && source.weight.scaling != Scaling::kNone;
}

MatrixSource source_of(const float* values, int rows, int cols) {
  return {
      rows, cols,
      [values, width = static_cast<size_t>(cols)](int first, int count, DType dtype, void* out) {
        convert(values + first * width, DType::kFloat32, out, dtype, count * width);
      }};
}

}  // namespace

Weights::Weights(DType dtype, const Kernels& kernels) : dtype_(dtype), kernels_(kernels) {}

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

PackedLinear Weights::layout_of(const LinearSource& source) const {
  const bool int8 = source.quantization == Quantization::kInt8;
  const bool mx = source.quantization == Quantization::kMxFloat4;
  PackedLinear packed;
  packed.inputs = source.weight.cols;
  packed.outputs = source.weight.rows / (source.gated ? 2 : 1);
  packed.quantization = source.quantization;
  packed.panels = ceil_div(source.weight.rows, 2 * kernels_.lanes);
  packed.depth = round_up(packed.inputs, int8 ? kInt8Block : kernels_.depth_step);
  packed.group = int8 ? kInt8Group : mx ? kMxGroup : kernels_.group;
  packed.value_bits = mx ? 4 : 8 * static_cast<int>(size_of(dtype_));
  packed.activation = source.activation;
  packed.gated = source.gated;
  packed.adds = source.adds;
  if (packed.takes_codes()) {
    packed.value_bits = 8;
    packed.scaling = keeps_codes(source) ? source.weight.scaling : Scaling::kRows;
    packed.scale_blocks =
        packed.scaling == Scaling::kBlocks ? ceil_div(packed.inputs, kFloat8Block) : 1;
  }
  return packed;
}

const PackedLinear& Weights::pack(const LinearSource& source, ThreadPool& pool) {
  PackedLinear packed = layout_of(source);
  const int width = 2 * kernels_.lanes;
  const size_t columns = static_cast<size_t>(packed.panels) * width;

  if (!source.bias.empty()) {
    auto* bias = reinterpret_cast<float*>(take(sizeof(float) * columns));
    for (int row = 0; row < source.weight.rows; ++row) {
      bias[place_of(packed, row, width)] = source.bias[row];
    }
    packed.bias = bias;
  }
  float* scales = nullptr;
  if (packed.scale_blocks > 0) {
    scales = reinterpret_cast<float*>(take(sizeof(float) * columns * packed.scale_blocks));
  }
  const int mx_blocks =
      packed.quantization == Quantization::kMxFloat4 ? packed.depth / kMxBlock : 0;
  auto* exponents = reinterpret_cast<uint8_t*>(take(columns * mx_blocks));
  std::byte* weights = take(columns * packed.depth * packed.value_bits / 8);
  packed.exponents = exponents;
  packed.scales = scales;
  packed.weights = weights;

  struct Buffers {
    std::vector<float> floats;
    std::vector<uint8_t> exponents;
    std::vector<std::byte> dense;
  };
  const size_t inputs = packed.inputs;
  const size_t row_bytes = inputs * packed.value_bits / 8;
  // Leaves the rows in `dense` as they are to be held, and their scales in place.
  const auto read = [&](int first, int rows, Buffers& buffers) {
    buffers.dense.resize(rows * row_bytes);
    std::byte* dense = buffers.dense.data();
    if (packed.quantization == Quantization::kNone) {
      source.weight.read(first, rows, dtype_, dense);
    } else if (packed.quantization == Quantization::kMxFloat4) {
      buffers.exponents.resize(static_cast<size_t>(rows) * mx_blocks);
      const uint8_t* from = buffers.exponents.data();
      source.weight.read_mx(first, rows, reinterpret_cast<uint8_t*>(dense),
                            buffers.exponents.data());
      for (int row = first; row < first + rows; ++row) {
        uint8_t* to = exponents + place_of(packed, row, width, mx_blocks);
        for (int block = 0; block < mx_blocks; ++block) to[block * width] = *from++;
      }
    } else if (keeps_codes(source)) {
      source.weight.read(first, rows, DType::kFloat8, dense);
      for (int row = first; row < first + rows; ++row) {
        float* to = scales + place_of(packed, row, width, packed.scale_blocks);
        for (int block = 0; block < packed.scale_blocks; ++block) {
          to[block * width] = source.weight.scale(row, block);
        }
      }
    } else {
      buffers.floats.resize(rows * inputs);
      source.weight.read(first, rows, DType::kFloat32, buffers.floats.data());
      for (int row = 0; row < rows; ++row) {
        scales[place_of(packed, first + row, width)] =
            kernels_.quantize_weights(packed.quantization, &buffers.floats[row * inputs],
                                      packed.inputs, dense + row * inputs);
      }
    }
  };

  constexpr size_t kTaskBytes = size_t{256} << 10;
  const int part_width = packed.gated ? width / 2 : width;
  const int task_rows = static_cast<int>(ceil_div(kTaskBytes, row_bytes * width)) * part_width;
  const int group_bytes = packed.value_bits * packed.group / 8;
  const auto place = group_bytes == 1   ? interleave<1>
                     : group_bytes == 2 ? interleave<2>
                                        : interleave<4>;
  std::vector<Buffers> buffers(pool.threads());
  pool.run(ceil_div(packed.outputs, task_rows), [&](int task, int thread) {
    const int rows = std::min(task_rows, packed.outputs - task * task_rows);
    for (int first = task * task_rows; first < source.weight.rows; first += packed.outputs) {
      read(first, rows, buffers[thread]);
      for (int row = 0; row < rows; row += part_width) {
        const ptrdiff_t to = place_of(packed, first + row, width, packed.depth / packed.group);
        place(&buffers[thread].dense[row * row_bytes], std::min(part_width, rows - row), row_bytes,
              weights + to * group_bytes, width);
      }
    }
  });
  return linears_.emplace_back(packed);
}

const PackedExperts& Weights::pack_experts(std::span<const LinearSource> sources,
                                           ThreadPool& pool) {
  std::vector<const PackedLinear*> experts;
  for (const LinearSource& source : sources) experts.push_back(&pack(source, pool));
  const Linear& shape = *experts.front();
  return experts_.emplace_back(PackedExperts{shape, std::move(experts)});
}

const PackedExpansion& Weights::pack_expansion(const MatrixSource& weight, const LatentShape& shape,
                                               ThreadPool& pool) {
  const int head_rows = shape.plain + shape.value;
  const size_t rank = shape.rank;
  std::vector<float> head(head_rows * rank);
  std::vector<float> key(rank * shape.plain);
  PackedExpansion& packed = expansions_.emplace_back();
  for (int first = 0; first < weight.rows; first += head_rows) {
    weight.read(first, head_rows, DType::kFloat32, head.data());
    for (size_t i = 0; i < rank; ++i) {
      for (int j = 0; j < shape.plain; ++j) key[i * shape.plain + j] = head[j * rank + i];
    }
    packed.keys.push_back(&pack({source_of(key.data(), shape.rank, shape.plain)}, pool));
    packed.values.push_back(
        &pack({source_of(&head[shape.plain * rank], shape.value, shape.rank)}, pool));
  }
  return packed;
}

void Weights::add_row(const PackedLinear& weight, int row, float* out) const {
  const int width = 2 * kernels_.lanes;
  if (weight.quantization == Quantization::kInt8) {
    return add_interleaved<OffsetInt8>(weight, row, width, out);
  }
  switch (weight.quantization == Quantization::kFloat8 ? DType::kFloat8 : dtype_) {
    case DType::kFloat32:
      return add_interleaved<float>(weight, row, width, out);
    case DType::kFloat16:
      return add_interleaved<Float16>(weight, row, width, out);
    case DType::kBFloat16:
      return add_interleaved<BFloat16>(weight, row, width, out);
    case DType::kFloat8:
      return add_interleaved<Float8>(weight, row, width, out);
  }
}

}  // namespace warploom::cpu
