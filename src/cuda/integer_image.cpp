#include "cuda/integer_image.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>

#include "cuda/weight_layout.h"

namespace warploom::cuda {
namespace {

constexpr int kWordBytes = 4;
constexpr int kThreadBytes = 16;
constexpr int kLanes = 4;  // That share a row.

// A row's place among the 16 bytes of its first thread, and among pairs of scales.
struct RowPlace {
  explicit RowPlace(int row_in_run)
      : pair(row_in_run / 16 * 8 + row_in_run % 8), member(row_in_run % 16 / 8) {}

  int codes() const { return pair * kLanes * kThreadBytes + member * kWordBytes; }
  int scale() const { return (2 * pair + member) * kWordBytes; }

  int pair;
  int member;
};

// From four bytes of neighbouring codes: their low nibbles, then their high ones.
constexpr uint32_t unzip_nibbles(uint32_t word) {
  uint32_t swapped = (word ^ (word >> 4)) & 0x00f000f0;
  word ^= swapped | swapped << 4;
  swapped = (word ^ (word >> 8)) & 0x0000ff00;
  return word ^ (swapped | swapped << 8);
}
static_assert(unzip_nibbles(0x76543210) == 0x75316420);

void write_codes(const uint8_t* codes, int places, const IntegerLayout& layout, std::byte* to) {
  const int pair_bytes = layout.bytes_of(2);
  to += layout.scale_bytes();
  for (int unit = 0; unit < places / kInt4Unit; ++unit, codes += kInt4Unit / 2) {
    std::byte* own = to + unit / 4 * pair_bytes + unit / 2 % 2 * IntegerLayout::kInt4Bytes +
                     unit % 2 * 2 * kWordBytes;
    for (int lane = 0; lane < kLanes; ++lane) {
      const uint32_t word = unzip_nibbles(codes[lane] | codes[lane + 4] << 8 |
                                          codes[lane + 8] << 16 | uint32_t{codes[lane + 12]} << 24);
      std::memcpy(own + lane * kThreadBytes, &word, kWordBytes);
    }
  }
}

// `run_of(row)` gives the run that has a source's row, and that row's place in it.
template <typename RunOf>
void write_int4(const Int4Source& source, Share rows, const PackedLinear& packed, RunOf run_of) {
  const IntegerLayout layout = integer_layout(packed);
  const auto [places, group, reorders] = source.form;
  const size_t groups = source.form.groups();
  std::vector<uint8_t> codes(size_t{1} * rows.count * places / 2);
  std::vector<float> scales(rows.count * groups);
  std::vector<uint8_t> zeros(scales.size());
  source.read(rows.first, rows.count, codes.data(), scales.data(), zeros.data());

  std::vector<uint16_t> narrow(scales.size());
  convert(scales.data(), DType::kFloat32, narrow.data(), packed.dtype, scales.size());
  const uint16_t base = code_base(packed.dtype == DType::kFloat16);
  const int pair_bytes = layout.bytes_of(2);
  for (size_t row = 0; row < static_cast<size_t>(rows.count); ++row) {
    const auto [run, place] = run_of(rows.first + static_cast<int>(row));
    write_codes(&codes[row * places / 2], places, layout, run + place.codes());
    for (int first = 0; first < places; first += layout.scale_places) {
      const size_t index = row * groups + first / group;
      const std::array<uint16_t, 2> both{narrow[index], static_cast<uint16_t>(base | zeros[index])};
      std::memcpy(
          run + first / IntegerLayout::kPlaces * pair_bytes +
              first % IntegerLayout::kPlaces / layout.scale_places * IntegerLayout::kScaleBytes +
              place.scale(),
          both.data(), kWordBytes);
    }
  }
}

// An update may come in 16 bits.
void read_int8_row(const MatrixSource& weight, int row, std::span<int8_t> codes, float& scale) {
  if (weight.read_int8) return weight.read_int8(row, 1, codes.data(), &scale);
  std::vector<float> values(codes.size());
  weight.read(row, 1, DType::kFloat32, values.data());
  const auto [least, most] = std::ranges::minmax(values);
  scale = int8_scale(std::max(-least, most));
  std::ranges::transform(values, codes.begin(), [&](float value) {
    return static_cast<int8_t>(std::nearbyint(value * (1 / scale)));
  });
}

template <typename RunOf>
void write_int8(const MatrixSource& weight, Share rows, const PackedLinear& packed, RunOf run_of) {
  constexpr int kStepPlaces = 32;
  const int scales_at = integer_layout(packed).run_bytes() - IntegerLayout::kScaleBytes;
  std::vector<int8_t> codes(weight.cols);
  for (int row = rows.first; row < rows.end(); ++row) {
    float scale = 0;
    read_int8_row(weight, row, codes, scale);
    const auto [run, place] = run_of(row);
    for (int first = 0; first < weight.cols; first += kWordBytes) {
      std::memcpy(run + place.codes() + first / kStepPlaces * kRunRows * kStepPlaces +
                      first / kWordBytes % kLanes * kThreadBytes + first / 16 % 2 * 2 * kWordBytes,
                  &codes[first], kWordBytes);
    }
    const int row_in_run = packed_row(packed.gated, packed.weight_rows, row) % kRunRows;
    std::memcpy(run + scales_at + sizeof scale * row_in_run, &scale, sizeof scale);
  }
}

}  // namespace

IntegerLayout integer_layout(const Linear& weight) {
  if (weight.quantization == Quantization::kInt8) return {round_up(weight.inputs, kRowPlaces), 0};
  int scale_places = IntegerLayout::kPlaces;
  while (weight.int4.groups() > 1 && weight.int4.group % scale_places != 0) scale_places /= 2;
  return {round_up(weight.int4.places, kRowPlaces), scale_places};
}

void write_integer_runs(const LinearSource& source, const PackedLinear& packed, int first_run,
                        std::span<std::byte> runs) {
  const size_t run_bytes = integer_layout(packed).run_bytes();
  const auto run_of = [&](int row) {
    const int place = packed_row(packed.gated, packed.weight_rows, row);
    return std::pair{&runs[(place / kRunRows - first_run) * run_bytes], RowPlace(place % kRunRows)};
  };
  const int halves = halves_of(source);
  const int first = first_run * kRunRows / halves;  // In each half.
  const int count = std::min(static_cast<int>(runs.size() / run_bytes) * kRunRows / halves,
                             packed.outputs - first);
  for (int half = 0; half < halves; ++half) {
    for (const Share rows : source.given_among({half * packed.outputs + first, count})) {
      packed.quantization == Quantization::kInt8
          ? write_int8(source.weight, rows, packed, run_of)
          : write_int4(source.weight.int4, rows, packed, run_of);
    }
  }
}

}  // namespace warploom::cuda
