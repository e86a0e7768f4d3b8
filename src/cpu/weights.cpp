#include "cpu/weights.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <utility>

#include "base/error.h"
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

// Calls pack(its index in PackedExpansion::keys and ::values, key, value) for each head.
void for_each_head(const MatrixSource& weight, const LatentShape& shape, const auto& pack) {
  const int head_rows = shape.plain + shape.value;
  const size_t rank = shape.rank;
  std::vector<float> head(head_rows * rank);
  std::vector<float> key(rank * shape.plain);
  for (int first = 0; first < weight.rows; first += head_rows) {
    weight.read(first, head_rows, DType::kFloat32, head.data());
    for (size_t i = 0; i < rank; ++i) {
      for (int j = 0; j < shape.plain; ++j) key[i * shape.plain + j] = head[j * rank + i];
    }
    const std::span value = std::span(head).subspan(shape.plain * rank);
    pack(first / head_rows, LinearSource{source_of(key, shape.rank, shape.plain)},
         LinearSource{source_of({value.begin(), value.end()}, shape.value, shape.rank)});
  }
}

int mx_blocks_of(const PackedLinear& weight) {
  return weight.quantization == Quantization::kMxFloat4 ? weight.depth / kMxBlock : 0;
}

// Calls fill(rows, thread) for all rows that the source gives. Each task owns whole panels.
void for_each_run(const PackedLinear& packed, const LinearSource& source, int width,
                  ThreadPool& pool, const auto& fill) {
  constexpr size_t kTaskBytes = size_t{256} << 10;
  const int part_width = packed.gated ? width / 2 : width;
  const int task_rows = static_cast<int>(ceil_div(kTaskBytes, packed.panel_bytes)) * part_width;
  pool.run(ceil_div(packed.outputs, task_rows), [&](int task, int thread) {
    const int rows = std::min(task_rows, packed.outputs - task * task_rows);
    for (int first = task * task_rows; first < source.weight.rows; first += packed.outputs) {
      for (const Share run : source.given_among({first, rows})) fill(run, thread);
    }
  });
}

// From eight codes in order to the first four in the low halves of the bytes.
uint32_t deal_nibbles(uint32_t codes) {
  const auto swap = [&](uint32_t mask, int distance) {
    const uint32_t difference = (codes ^ codes >> distance) & mask;
    codes ^= difference | difference << distance;
  };
  swap(0x0000ff00, 8);
  swap(0x00f000f0, 4);
  return codes;
}

// One row, as Int4Source gives it, to its place in a panel.
void place_int4(const PackedLinear& weight, int row, int width, const std::byte* codes,
                const float* scales, const uint8_t* zeros) {
  const ptrdiff_t place = place_of(weight, row, width);
  const ptrdiff_t column = place % width;
  std::byte* to = weight.weights + place / width * weight.panel_bytes;
  for (int start = 0; start < weight.depth; start += weight.int4.group) {
    const uint32_t rounded = std::bit_cast<uint32_t>(*scales++) + 0x800;
    const auto top = static_cast<uint16_t>(rounded >> 16);
    std::memcpy(to + column * sizeof(top), &top, sizeof(top));
    to[width * sizeof(top) + column] = static_cast<std::byte>((rounded >> 8 & 0xf0) | *zeros++);
    to += kInt4GroupBytes * width;
    const int places = std::min(weight.int4.group, weight.depth - start);
    for (int i = 0; i < places; i += kNibbleGroup) {
      uint32_t word = 0;
      std::memcpy(&word, codes, sizeof(word));
      word = deal_nibbles(word);
      std::memcpy(to + column * sizeof(word), &word, sizeof(word));
      codes += sizeof(word);
      to += width * sizeof(word);
    }
  }
}

void fill_int4(const PackedLinear& packed, const LinearSource& source, int width,
               ThreadPool& pool) {
  const Int4Source& int4 = source.weight.int4;
  if (source.given_among({0, source.weight.rows}).empty()) return;
  if (!int4.read || int4.form != packed.int4) {
    throw Error("a weight in INT4 was given rows in another form");
  }
  if (packed.int4.reorders) std::copy_n(int4.order->begin(), packed.depth, packed.order);
  const size_t row_bytes = packed.depth / 2;
  const size_t groups = packed.int4.groups();
  struct Buffers {
    std::vector<std::byte> codes;
    std::vector<float> scales;
    std::vector<uint8_t> zeros;
  };
  std::vector<Buffers> buffers(pool.threads());
  for_each_run(packed, source, width, pool, [&](Share run, int thread) {
    auto& [codes, scales, zeros] = buffers[thread];
    codes.resize(run.count * row_bytes);
    scales.resize(run.count * groups);
    zeros.resize(run.count * groups);
    int4.read(run.first, run.count, reinterpret_cast<uint8_t*>(codes.data()), scales.data(),
              zeros.data());
    for (int i = 0; i < run.count; ++i) {
      place_int4(packed, run.first + i, width, &codes[i * row_bytes], &scales[i * groups],
                 &zeros[i * groups]);
    }
  });
}

}  // namespace

std::byte* Arena::take(size_t bytes) {
  bytes = round_up<size_t>(bytes, 64);
  if (bytes > unused_.size()) {
    // Blocks double, since each leaves part of a huge page resident and unused.
    constexpr size_t kFirstBlockBytes = size_t{64} << 20;
    const HostMemory& block =
        blocks_.emplace_back(std::max({bytes, bytes_, kFirstBlockBytes}), pages_);
    unused_ = {block.data(), block.size()};
  }
  std::byte* taken = unused_.data();
  unused_ = unused_.subspan(bytes);
  bytes_ += bytes;
  return taken;
}

void Arena::discard() {
  for (HostMemory& block : blocks_) block.discard();
}

Weights::Weights(DType dtype, const Kernels& kernels, HostMemory::Pages pages)
    : dtype_(dtype), kernels_(kernels), matrices_(pages) {}

const float* Weights::pack_floats(std::span<const float> values) {
  auto* packed = reinterpret_cast<float*>(floats_.take(values.size_bytes()));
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
  packed.group = int8 ? kInt8Group : mx ? kNibbleGroup : kernels_.group;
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
  size_t header_bytes = 0;  // Of one output.
  if (source.quantization == Quantization::kInt4) {
    packed.int4 = source.weight.int4.form;
    packed.depth = packed.int4.places;
    packed.group = kNibbleGroup;
    packed.value_bits = 4;
    header_bytes = size_t{kInt4GroupBytes} * packed.int4.groups();
  }
  const size_t code_bytes = static_cast<size_t>(packed.depth) * packed.value_bits / 8;
  packed.panel_bytes = (header_bytes + code_bytes) * 2 * kernels_.lanes;
  return packed;
}

const PackedLinear& Weights::reserve(const LinearSource& source) {
  PackedLinear packed = layout_of(source);
  const size_t columns = size_t{2} * packed.panels * kernels_.lanes;
  const auto floats = [&](size_t count) {
    return count > 0 ? reinterpret_cast<float*>(matrices_.take(sizeof(float) * count)) : nullptr;
  };
  packed.bias = floats(source.bias.empty() ? 0 : columns);
  packed.scales = floats(columns * packed.scale_blocks);
  packed.exponents = reinterpret_cast<uint8_t*>(matrices_.take(columns * mx_blocks_of(packed)));
  if (packed.int4.reorders) {
    packed.order = reinterpret_cast<int32_t*>(matrices_.take(sizeof(int32_t) * packed.depth));
  }
  packed.weights = matrices_.take(packed.panels * packed.panel_bytes);
  return linears_.emplace_back(packed);
}

const PackedLinear& Weights::pack(const LinearSource& source, ThreadPool& pool) {
  const PackedLinear& packed = reserve(source);
  if (!skips_) fill(packed, source, pool);
  return packed;
}

void Weights::fill(const PackedLinear& packed, const LinearSource& source, ThreadPool& pool) const {
  const int width = 2 * kernels_.lanes;
  for (int row = 0; row < std::ssize(source.bias); ++row) {
    if (source.gives_bias(row)) packed.bias[place_of(packed, row, width)] = source.bias[row];
  }
  if (packed.quantization == Quantization::kInt4) return fill_int4(packed, source, width, pool);
  const int mx_blocks = mx_blocks_of(packed);
  float* scales = packed.scales;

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
        uint8_t* to = packed.exponents + place_of(packed, row, width, mx_blocks);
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
    } else if (packed.quantization == Quantization::kInt8 && source.weight.read_int8) {
      buffers.floats.resize(rows);
      source.weight.read_int8(first, rows, reinterpret_cast<int8_t*>(dense), buffers.floats.data());
      for (std::byte& code : buffers.dense) code ^= std::byte{kInt8Offset};
      for (int row = 0; row < rows; ++row) {
        scales[place_of(packed, first + row, width)] = buffers.floats[row];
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

  const int part_width = packed.gated ? width / 2 : width;
  const int group_bytes = packed.value_bits * packed.group / 8;
  const auto place = group_bytes == 1   ? interleave<1>
                     : group_bytes == 2 ? interleave<2>
                                        : interleave<4>;
  std::vector<Buffers> buffers(pool.threads());
  for_each_run(packed, source, width, pool, [&](Share run, int thread) {
    read(run.first, run.count, buffers[thread]);
    for (int row = run.first, count = 0; row < run.end(); row += count) {
      count = std::min(part_width - row % packed.outputs % part_width, run.end() - row);
      const ptrdiff_t to = place_of(packed, row, width, packed.depth / packed.group);
      place(&buffers[thread].dense[(row - run.first) * row_bytes], count, row_bytes,
            packed.weights + to * group_bytes, width);
    }
  });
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
  PackedExpansion& packed = expansions_.emplace_back();
  for (int row = 0; row < weight.rows; row += shape.plain + shape.value) {
    packed.keys.push_back(&reserve({MatrixSource{shape.rank, shape.plain}}));
    packed.values.push_back(&reserve({MatrixSource{shape.value, shape.rank}}));
  }
  if (!skips_) repack(packed, weight, shape, pool);
  return packed;
}

void Weights::repack(const Linear& linear, std::span<const LinearSource> sources,
                     ThreadPool& pool) const {
  const auto experts = std::ranges::find(experts_, &linear, [](const Linear& it) { return &it; });
  if (experts == experts_.end()) {
    return fill(static_cast<const PackedLinear&>(linear), sources.front(), pool);
  }
  for (size_t i = 0; i < sources.size(); ++i) fill(*experts->experts[i], sources[i], pool);
}

void Weights::repack(const PackedExpansion& packed, const MatrixSource& weight,
                     const LatentShape& shape, ThreadPool& pool) const {
  for_each_head(weight, shape, [&](int head, const LinearSource& key, const LinearSource& value) {
    fill(*packed.keys[head], key, pool);
    fill(*packed.values[head], value, pool);
  });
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
