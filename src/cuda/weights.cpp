#include "cuda/weights.h"

#include <algorithm>
#include <cstring>

#include "base/error.h"
#include "cuda/integer_image.h"
#include "cuda/kernels/gemm.h"
#include "cuda/matrices.h"
#include "cuda/weight_layout.h"

namespace warploom::cuda {
namespace {

constexpr int kMaxThreads = 16;
constexpr int kMaxPieceRows = kLoaderBufferBytes / 2 / sizeof(float);

// The source's row that goes here: a gated weight alternates kGateRows of each half.
int source_row(const LinearSource& source, int row) {
  if (!source.gated) return row;
  const int group = row / kGateRows;
  return group % 2 * (source.weight.rows / 2) + group / 2 * kGateRows + row % kGateRows;
}

// edit(source, its row, that row's float)
template <typename Edit>
void for_each_row(std::span<const LinearSource> sources, const PackedLinear& packed, float* values,
                  Edit edit) {
  for (const LinearSource& source : sources) {
    for (int row = 0; row < packed.weight_rows; ++row) {
      edit(source, source_row(source, row), values[row]);
    }
    values += rows_apart(packed);
  }
}

void write_run_scales(std::span<const LinearSource> sources, const PackedLinear& packed,
                      float* values) {
  for (int chunk = 0; chunk < ceil_div(packed.inputs, kFloat8Block); ++chunk) {
    for (const LinearSource& source : sources) {
      const auto write = [&](int row, float& value) {
        if (row < packed.weight_rows && source.gives_row(source_row(source, row))) {
          value = source.weight.scale(source_row(source, row), chunk);
        }
      };
      for (int row = 0; row < rows_apart(packed); row += kScaleRunRows) {
        write(row, values[0]);
        write(source.gated ? row + kGateRows : row, values[1]);
        values += kRunScalesFloats;
      }
    }
  }
}

// If so, that happens on the GPU, from 16 bits.
bool needs_quantizing(const LinearSource& source, const PackedLinear& packed) {
  return packed.dtype == DType::kFloat8 && source.weight.scaling != packed.scaling;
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

// The driver may refuse runs that span two allocations, as those of neighbouring tensors can, or
// that lie at a pitch it did not choose. They then go one by one, and any other failure recurs.
void copy_runs(Stream& stream, const StridedCopy& runs) {
  try {
    stream.copy(runs);
  } catch (const Error&) {
    for (size_t run = 0; run < runs.count; ++run) {
      stream.copy({static_cast<std::byte*>(runs.to) + run * runs.to_stride, runs.bytes,
                   static_cast<const std::byte*>(runs.from) + run * runs.from_stride, runs.bytes,
                   runs.bytes, 1});
    }
  }
}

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

  for (int half = 0; half < halves; ++half) {
    weight.read_mx(half * (weight.rows / halves) + first, rows, codes.data(), exponents.data());
    for (size_t row = 0, from = 0; row < static_cast<size_t>(rows); ++row) {
      const size_t to = packed_row(source.gated, weight.rows,
                                   half * (weight.rows / halves) + static_cast<int>(row));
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

WeightLoader::WeightLoader(DType dtype, int threads, Region& matrices, Region& floats)
    : dtype_(dtype),
      matrices_(matrices),
      floats_(floats),
      pool_(std::min(threads, kMaxThreads)),
      lanes_(pool_.threads()) {}

PackedLinear WeightLoader::load(const LinearSource& source) {
  PackedLinear packed = layout_of(source, dtype_);
  fill({&source, 1}, packed);
  return packed;
}

PackedLinear WeightLoader::load_experts(std::span<const LinearSource> sources) {
  PackedLinear packed = layout_of_experts(sources, dtype_);
  fill(sources, packed);
  return packed;
}

float* WeightLoader::load_floats(std::span<const float> values) {
  auto* place = reinterpret_cast<float*>(floats_.allocate(values.size_bytes()));
  reload_floats(place, values);
  return place;
}

void WeightLoader::reload_floats(const float* place, std::span<const float> values) {
  lanes_[0].stream.upload(const_cast<float*>(place), values.data(), values.size_bytes());
  lanes_[0].stream.synchronize();
}

void WeightLoader::fill(std::span<const LinearSource> sources, PackedLinear& packed) {
  if (packed.scaling == Scaling::kBlocks) {
    edit_floats(packed.scales, scale_floats(packed),
                [&](float* scales) { write_run_scales(sources, packed, scales); });
  } else if (packed.scaling == Scaling::kRows) {
    edit_floats(packed.scales, scale_floats(packed), [&](float* scales) {
      for_each_row(sources, packed, scales, [&](const LinearSource& source, int row, float& scale) {
        if (!source.gives_row(row) || needs_quantizing(source, packed)) return;
        scale = source.weight.scale(row, 0);
      });
    });
  }
  if (has_bias(sources)) {
    edit_floats(packed.bias, row_floats(packed), [&](float* biases) {
      for_each_row(sources, packed, biases, [](const LinearSource& source, int row, float& bias) {
        if (!source.bias.empty() && source.gives_bias(row)) bias = source.bias[row];
      });
    });
  }
  if (packed.quantization == Quantization::kMxFloat4) {
    load_mx(sources, packed);
  } else if (packed.has_integers()) {
    load_integers(sources, packed);
  } else {
    load_rows(sources, packed);
  }
}

// New floats begin as zeros.
void WeightLoader::edit_floats(float*& place, size_t count,
                               const std::function<void(float*)>& edit) {
  std::vector<float> values(count);
  if (place == nullptr) {
    place = reinterpret_cast<float*>(floats_.allocate(sizeof(float) * count));
  } else {
    lanes_[0].stream.download(values.data(), place, sizeof(float) * count);
    lanes_[0].stream.synchronize();
  }
  edit(values.data());
  reload_floats(place, values);
}

void WeightLoader::load_rows(std::span<const LinearSource> sources, PackedLinear& packed) {
  if (packed.weight == nullptr) {
    const size_t bytes = matrix_bytes(packed);
    packed.weight = matrices_.allocate(bytes);
    if (rows_apart(packed) > packed.weight_rows) {
      lanes_[0].stream.clear(packed.weight, bytes);
      lanes_[0].stream.synchronize();
    }
  }
  // A piece fits a buffer, and lies in one half of one source.
  std::vector<std::pair<int, Share>> pieces;
  for (int index = 0; index < std::ssize(sources); ++index) {
    const LinearSource& source = sources[index];
    const size_t row_bytes =
        packed.stride * size_of(needs_quantizing(source, packed) ? dtype_ : packed.dtype);
    const int most = std::min(static_cast<int>(kLoaderBufferBytes / row_bytes), kMaxPieceRows) /
                     kGateRows * kGateRows;
    for (int half = 0; half < halves_of(source); ++half) {
      for (const Share& given : source.given_among({half * packed.outputs, packed.outputs})) {
        for (int row = given.first; row < given.end(); row += most) {
          pieces.push_back({index, {row, std::min(most, given.end() - row)}});
        }
      }
    }
  }
  pool_.run(static_cast<int>(pieces.size()), [&](int piece, int thread) {
    const auto& [index, rows] = pieces[piece];
    load_piece(
        lane_of(thread), sources[index], rows, packed,
        index * rows_apart(packed) + packed_row(packed.gated, packed.weight_rows, rows.first));
  });
}

void WeightLoader::load_piece(Lane& lane, const LinearSource& source, Share rows,
                              const PackedLinear& packed, int first_packed) const {
  const auto place = [&](void* first_row, const void* from, size_t row_bytes) {
    const int run_rows = source.gated ? kGateRows : rows.count;
    const size_t run_bytes = run_rows * row_bytes;
    copy_runs(lane.stream, {static_cast<std::byte*>(first_row) + first_packed * row_bytes,
                            halves_of(source) * run_bytes, from, run_bytes, run_bytes,
                            static_cast<size_t>(rows.count / run_rows)});
  };
  const bool quantizes = needs_quantizing(source, packed);
  const DType dtype = quantizes ? dtype_ : packed.dtype;
  const size_t row_bytes = packed.stride * size_of(dtype);
  const bool is_staged = lane.gather(source.weight, rows, dtype, row_bytes);
  if (!is_staged) {
    read_padded(source.weight, rows.first, rows.count, dtype, row_bytes, lane.buffer.get());
  }
  if (quantizes) {
    if (!is_staged) lane.stream.upload(lane.stage(), lane.buffer.get(), rows.count * row_bytes);
    if (!lane.quantized) lane.quantized = allocate_device(kLoaderBufferBytes);
    std::byte* codes = lane.quantized.get();
    auto* scales = reinterpret_cast<float*>(codes + kLoaderBufferBytes / 2);
    launch_quantize(lane.stream, nullptr, rows.count,
                    {lane.stage(),
                     dtype,
                     rows.count,
                     packed.stride,
                     packed.stride,
                     {Quantization::kFloat8, Scaling::kRows, codes, scales}});
    place(packed.weight, codes, packed.stride);
    place(packed.scales, scales, sizeof(float));
  } else {
    place(packed.weight, is_staged ? lane.stage() : lane.buffer.get(), row_bytes);
  }
  lane.stream.synchronize();
}

void WeightLoader::load_mx(std::span<const LinearSource> sources, PackedLinear& packed) {
  load_runs(sources, packed,
            [](const LinearSource& source, int first_run, std::span<std::byte> runs) {
              read_mx_runs(source, first_run,
                           {reinterpret_cast<MxTile*>(runs.data()), runs.size() / sizeof(MxTile)});
            });
}

void WeightLoader::load_integers(std::span<const LinearSource> sources, PackedLinear& packed) {
  const IntegerLayout layout = integer_layout(packed);
  load_runs(sources, packed,
            [&](const LinearSource& source, int first_run, std::span<std::byte> runs) {
              write_integer_runs(source, packed, first_run, runs);
            });
  if (!packed.int4.reorders) return;
  const size_t bytes = sizeof(int32_t) * layout.places;
  if (packed.order == nullptr) {
    packed.order = reinterpret_cast<int32_t*>(floats_.allocate(order_bytes(packed)));
  }
  for (size_t i = 0; i < sources.size(); ++i) {
    if (!sources[i].weight.int4.order) continue;  // An update leaves this expert alone.
    std::vector<int32_t> order = *sources[i].weight.int4.order;
    order.resize(layout.places, -1);
    lanes_[0].stream.upload(packed.order + i * layout.places, order.data(), bytes);
    lanes_[0].stream.synchronize();
  }
}

void WeightLoader::load_runs(std::span<const LinearSource> sources, PackedLinear& packed,
                             const WriteRuns& write) {
  const size_t run_bytes = bytes_of_run(packed);
  const int runs = ceil_div(rows_apart(packed), kRunRows);
  const int all_runs = runs * static_cast<int>(sources.size());
  const int most_runs = std::min(static_cast<int>(kLoaderBufferBytes / run_bytes),
                                 ceil_div(all_runs, 2 * pool_.threads()));
  const int pieces = ceil_div(runs, most_runs);
  if (packed.weight == nullptr) packed.weight = matrices_.allocate(matrix_bytes(packed));

  pool_.run(pieces * static_cast<int>(sources.size()), [&](int index, int thread) {
    const LinearSource& source = sources[index / pieces];
    if (source.given_among({0, packed.weight_rows}).empty()) return;
    Lane& lane = lane_of(thread);
    const int first = index % pieces * most_runs;
    const std::span bytes(lane.buffer.get(), run_bytes * std::min(most_runs, runs - first));
    std::byte* place = packed.weight + (index / pieces * runs + first) * run_bytes;
    if (source.kept_rows.empty()) {
      std::ranges::fill(bytes, std::byte{});
    } else {
      lane.stream.download(bytes.data(), place, bytes.size());
      lane.stream.synchronize();
    }
    write(source, first, bytes);
    lane.stream.upload(place, bytes.data(), bytes.size());
    lane.stream.synchronize();
  });
}

std::byte* WeightLoader::Lane::stage() {
  if (!staged) staged = allocate_device(kLoaderBufferBytes);
  return staged.get();
}

// Stages rows that lie on a GPU and need neither converting nor padding. False for any others.
bool WeightLoader::Lane::gather(const MatrixSource& weight, Share rows, DType dtype,
                                size_t row_bytes) {
  if (!weight.on_gpu || weight.cols * size_of(dtype) != row_bytes) return false;
  for (int row = rows.first, count = 0; row < rows.end(); row += count) {
    const GpuRows run = weight.on_gpu(row);
    if (run.data == nullptr || run.dtype != dtype) return false;
    const auto follows = [&] {
      const GpuRows next = weight.on_gpu(row + count);
      return next.dtype == dtype && next.data == run.data + count * run.stride_bytes;
    };
    for (count = 1; row + count < rows.end() && follows();) ++count;
    copy_runs(stream, {stage() + (row - rows.first) * row_bytes, row_bytes, run.data,
                       run.stride_bytes, row_bytes, static_cast<size_t>(count)});
  }
  return true;
}

WeightLoader::Lane& WeightLoader::lane_of(int thread) {
  gpu_.bind();
  Lane& lane = lanes_[thread];
  if (!lane.buffer) lane.buffer = allocate_pinned(kLoaderBufferBytes);
  return lane;
}

}  // namespace warploom::cuda
