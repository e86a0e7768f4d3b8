#include "cuda/weights.h"

#include <algorithm>
#include <cstring>

#include "base/error.h"
#include "cuda/kernels/gemm.h"
#include "cuda/matrices.h"

namespace warploom::cuda {
namespace {

constexpr size_t kBufferBytes = 2 << 20;
constexpr int kMaxThreads = 16;
constexpr int kMaxInputs = kBufferBytes / 2 / (2 * kGateRows);
constexpr int kMaxMxInputs = kMaxInputs / 2;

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
  const int most = source.quantization == Quantization::kMxFloat4 ? kMaxMxInputs : kMaxInputs;
  if (weight.cols % 8 != 0 || weight.cols > most || (source.gated && outputs % 8 != 0)) {
    throw InputError(
        "the GPU needs hidden and MLP widths that are multiples of 8, up to {}, and a weight is {} "
        "by {}; pass --device cpu",
        most, outputs, weight.cols);
  }
  if (source.gated && weight.scaling == Scaling::kBlocks && weight.rows % kScaleRunRows != 0) {
    throw InputError(
        "with block scales, the GPU needs an MLP width that is a multiple of {}, not {}; pass "
        "--device cpu",
        kScaleRunRows / 2, outputs);
  }
}

// From one source's packed rows to the next's.
int rows_apart(const PackedLinear& packed) {
  return packed.experts > 0 ? packed.expert_rows : packed.weight_rows;
}

// value_of(source, its row) for each packed row, and the zeros that a last tile reads.
template <typename ValueOf>
std::vector<float> for_each_row(std::span<const LinearSource> sources, const PackedLinear& packed,
                                ValueOf value_of) {
  std::vector<float> values(packed.stacked_rows() + kGemmMaxCols);
  float* next = values.data();
  for (const LinearSource& source : sources) {
    for (int row = 0; row < packed.weight_rows; ++row) {
      next[row] = value_of(source, source_row(source, row));
    }
    next += rows_apart(packed);
  }
  return values;
}

std::vector<RunScales> run_scales(std::span<const LinearSource> sources,
                                  const PackedLinear& packed) {
  std::vector<RunScales> scales;
  for (int chunk = 0; chunk < ceil_div(packed.inputs, kFloat8Block); ++chunk) {
    for (const LinearSource& source : sources) {
      const auto scale = [&](int row) {
        return row < packed.weight_rows ? source.weight.scale(source_row(source, row), chunk) : 0;
      };
      for (int row = 0; row < rows_apart(packed); row += kScaleRunRows) {
        scales.push_back({{scale(row), scale(source.gated ? row + kGateRows : row)}});
      }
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

int mx_chunks(int cols) { return round_up(ceil_div(cols, kMxChunkCols), kMxChunkMultiple); }

// The packed rows from `first_run`, as many runs of them as `tiles` holds.
void read_mx_runs(const LinearSource& source, int first_run, std::span<MxTile> tiles) {
  const MatrixSource& weight = source.weight;
  const int chunks = mx_chunks(weight.cols);
  const int halves = halves_of(source);
  const int first = first_run * kMxRunRows / halves;  // In each half.
  const int rows = std::min(static_cast<int>(tiles.size()) / chunks * kMxRunRows / halves,
                            weight.rows / halves - first);
  const int blocks = weight.cols / kMxBlock;
  constexpr int kBlockBytes = kMxBlock / 2;
  constexpr int kChunkBlocks = kMxChunkCols / kMxBlock;
  std::vector<uint8_t> exponents(size_t{1} * rows * blocks);
  std::vector<uint8_t> codes(exponents.size() * kBlockBytes);

  std::ranges::fill(tiles, MxTile{});
  for (int half = 0; half < halves; ++half) {
    weight.read_mx(half * (weight.rows / halves) + first, rows, codes.data(), exponents.data());
    for (size_t row = 0, from = 0; row < static_cast<size_t>(rows); ++row) {
      const size_t to = (row / kGateRows * halves + half) * kGateRows + row % kGateRows;
      for (size_t block = 0; block < static_cast<size_t>(blocks); ++block, ++from) {
        MxTile& tile = tiles[to / kMxRunRows * chunks + block / kChunkBlocks];
        tile.exponents[to % kMxRunRows][block % kChunkBlocks] = exponents[from];
        std::memcpy(&tile.codes[to % kMxRunRows][block % kChunkBlocks * kBlockBytes],
                    &codes[from * kBlockBytes], kBlockBytes);
      }
    }
  }
}

}  // namespace

WeightLoader::WeightLoader(DType dtype, int threads, std::vector<DeviceMemory>& memory)
    : dtype_(dtype),
      memory_(memory),
      pool_(std::min(threads, kMaxThreads)),
      lanes_(pool_.threads()) {}

PackedLinear WeightLoader::load(const LinearSource& source) {
  PackedLinear packed = describe(source);
  fill({&source, 1}, packed);
  return packed;
}

// A tile that writes codes counts on zeros after the weight's last row.
PackedLinear WeightLoader::load_experts(std::span<const LinearSource> sources) {
  PackedLinear packed = describe(sources.front());
  const bool writes_codes = packed.gated && packed.dtype == DType::kFloat8;
  packed.experts = static_cast<int>(sources.size());
  packed.expert_rows = round_up(packed.weight_rows, writes_codes ? kCodesTileCols : kScaleRunRows);
  fill(sources, packed);
  return packed;
}

float* WeightLoader::load_floats(std::span<const float> values) {
  std::byte* memory = allocate(values.size_bytes(), false);
  lanes_[0].stream.upload(memory, values.data(), values.size_bytes());
  lanes_[0].stream.synchronize();
  return reinterpret_cast<float*>(memory);
}

PackedLinear WeightLoader::describe(const LinearSource& source) const {
  check_supported(source);
  const MatrixSource& weight = source.weight;
  const bool float8 = source.quantization == Quantization::kFloat8;
  const Scaling scaling = float8 ? std::max(weight.scaling, Scaling::kRows) : Scaling::kNone;
  const DType dtype = float8 ? DType::kFloat8 : dtype_;
  return {{weight.cols, weight.rows / halves_of(source), source.quantization, scaling},
          dtype,
          weight.rows,
          round_up(weight.cols, kGemmChunkBytes / static_cast<int>(size_of(dtype))),
          source.activation,
          source.gated,
          source.adds};
}

void WeightLoader::fill(std::span<const LinearSource> sources, PackedLinear& packed) {
  if (packed.scaling == Scaling::kBlocks) {
    const std::vector<RunScales> scales = run_scales(sources, packed);
    packed.scales = load_floats({scales.front().of_group, scales.size() * kRunScalesFloats});
  } else if (packed.scaling == Scaling::kRows) {
    packed.scales = load_floats(for_each_row(sources, packed, [](const auto& source, int row) {
      const MatrixSource& weight = source.weight;
      return weight.scaling == Scaling::kRows ? weight.scale(row, 0) : 0;  // Or `load_rows` does.
    }));
  }
  if (!sources.front().bias.empty()) {
    packed.bias = load_floats(for_each_row(
        sources, packed, [](const auto& source, int row) { return source.bias[row]; }));
  }
  if (packed.quantization == Quantization::kMxFloat4) {
    load_mx(sources, packed);
  } else {
    load_rows(sources, packed);
  }
}

// A 16-bit weight that is to be held in FP8 is quantized on the GPU, a buffer at a time.
void WeightLoader::load_rows(std::span<const LinearSource> sources, PackedLinear& packed) {
  const bool quantize =
      packed.dtype == DType::kFloat8 && sources.front().weight.scaling == Scaling::kNone;
  const DType dtype = quantize ? dtype_ : packed.dtype;
  const size_t row_bytes = packed.stride * size_of(dtype);
  const size_t packed_row_bytes = packed.stride * size_of(packed.dtype);
  const int halves = halves_of(sources.front());
  const int most_rows = static_cast<int>(kBufferBytes / halves / row_bytes) / kGateRows * kGateRows;
  const int pieces = ceil_div(packed.outputs, most_rows);
  packed.weight =
      allocate(packed_row_bytes * packed.stacked_rows(), rows_apart(packed) > packed.weight_rows);

  pool_.run(pieces * static_cast<int>(sources.size()), [&](int index, int thread) {
    Lane& lane = lane_of(thread);
    if (quantize && !lane.unquantized) lane.unquantized = allocate_device(kBufferBytes);
    const LinearSource& source = sources[index / pieces];
    const int first = index % pieces * most_rows;  // In each half.
    const int rows = std::min(most_rows, packed.outputs - first);
    const int first_packed = index / pieces * rows_apart(packed) + halves * first;
    std::byte* place = packed.weight + first_packed * packed_row_bytes;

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
      launch_quantize(
          lane.stream, nullptr, halves * rows,
          {lane.unquantized.get(),
           dtype,
           halves * rows,
           packed.stride,
           packed.stride,
           {Quantization::kFloat8, Scaling::kRows, place, packed.scales + first_packed}});
    }
    lane.stream.synchronize();
  });
}

void WeightLoader::load_mx(std::span<const LinearSource> sources, PackedLinear& packed) {
  const size_t chunks = mx_chunks(packed.inputs);
  const size_t run_bytes = chunks * sizeof(MxTile);
  const int runs = packed.expert_rows / kMxRunRows;
  const auto most_runs = static_cast<int>(kBufferBytes / run_bytes);
  const int pieces = ceil_div(runs, most_runs);
  packed.weight = allocate(run_bytes * runs * packed.experts, false);

  pool_.run(pieces * packed.experts, [&](int index, int thread) {
    Lane& lane = lane_of(thread);
    const int first = index % pieces * most_runs;
    const std::span tiles(reinterpret_cast<MxTile*>(lane.buffer.get()),
                          chunks * std::min(most_runs, runs - first));
    read_mx_runs(sources[index / pieces], first, tiles);
    lane.stream.upload(packed.weight + (index / pieces * runs + first) * run_bytes, tiles.data(),
                       tiles.size_bytes());
    lane.stream.synchronize();
  });
}

std::byte* WeightLoader::allocate(size_t bytes, bool zeroed) {
  std::byte* memory = memory_.emplace_back(allocate_device(bytes)).get();
  if (zeroed) {
    lanes_[0].stream.clear(memory, bytes);
    lanes_[0].stream.synchronize();
  }
  return memory;
}

WeightLoader::Lane& WeightLoader::lane_of(int thread) {
  gpu_.bind();
  Lane& lane = lanes_[thread];
  if (!lane.buffer) lane.buffer = allocate_pinned(kBufferBytes);
  return lane;
}

}  // namespace warploom::cuda
