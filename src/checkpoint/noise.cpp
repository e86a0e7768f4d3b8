#include "checkpoint/noise.h"

#include <cmath>
#include <cstring>
#include <utility>
#include <vector>

#include "base/math.h"
#include "checkpoint/float8_weights.h"

namespace warploom {
namespace {

// A row is a chain of runs, each copied from a random place in a pool that stays in the L2 cache.
// One hash then serves a cache line, and nothing is converted.
constexpr size_t kRunValues = 32;
constexpr size_t kPoolStarts = size_t{1} << 16;
// The noise ends at 3.47 deviations.
constexpr float kNoiseScale = float8_scale(3.5F * kNoiseDeviation);

std::vector<std::byte> make_pool(DType dtype) {
  std::vector<float> values(kPoolStarts + kRunValues);
  for (size_t i = 0; i < values.size(); ++i) {
    const uint64_t bits = mix_bits(i);
    float sum = 0;  // Of four uniform values in (-1, 1), so its variance is 4/3.
    for (int shift = 0; shift < 64; shift += 16) {
      sum += (static_cast<float>((bits >> shift) & 0xffff) + 0.5F) * 0x1p-15F - 1;
    }
    values[i] = sum * std::sqrt(0.75F) * kNoiseDeviation;
    if (dtype == DType::kFloat8) values[i] /= kNoiseScale;
  }
  std::vector<std::byte> pool(values.size() * size_of(dtype));
  convert(values.data(), DType::kFloat32, pool.data(), dtype, values.size());
  return pool;
}

template <DType kDType>
void fill_rows(uint64_t key, size_t first_row, size_t rows, size_t cols, std::byte* out) {
  static const std::vector<std::byte> pool = make_pool(kDType);
  constexpr size_t kRunBytes = kRunValues * size_of(kDType);
  const std::byte* values = pool.data();
  const auto run = [values](uint64_t counter) {
    return values + mix_bits(counter) % kPoolStarts * size_of(kDType);
  };
  const size_t tail_bytes = cols % kRunValues * size_of(kDType);
  uint64_t counter = key + first_row * ceil_div(cols, kRunValues);
  for (size_t row = 0; row < rows; ++row) {
    for (size_t i = 0; i < cols / kRunValues; ++i, out += kRunBytes) {
      std::memcpy(out, run(counter++), kRunBytes);
    }
    if (tail_bytes > 0) std::memcpy(out, run(counter++), tail_bytes);
    out += tail_bytes;
  }
}

uint64_t key_of(std::string_view name) {
  uint64_t key = 0;
  for (const char c : name) key = mix_bits(key + static_cast<unsigned char>(c));
  return key;
}

}  // namespace

MatrixSource noise_matrix(std::string_view name, int rows, int cols) {
  const uint64_t key = key_of(name);
  return {rows, cols, [key, cols](int first_row, int count, DType dtype, void* out) {
            const auto fill = dtype == DType::kBFloat16  ? fill_rows<DType::kBFloat16>
                              : dtype == DType::kFloat16 ? fill_rows<DType::kFloat16>
                                                         : fill_rows<DType::kFloat32>;
            fill(key, first_row, count, cols, static_cast<std::byte*>(out));
          }};
}

MatrixSource float8_noise_matrix(std::string_view name, int rows, int cols, Scaling scaling) {
  const uint64_t key = key_of(name);
  const int blocks = ceil_div(rows, kFloat8Block) * ceil_div(cols, kFloat8Block);
  std::vector<float> scales(scaling == Scaling::kBlocks ? blocks : rows);
  for (size_t i = 0; i < scales.size(); ++i) {
    scales[i] = kNoiseScale * (0.75F + static_cast<float>(mix_bits(key - 1 - i) % 512) / 1024);
  }
  const auto read_codes = [key, cols](int first_row, int count, DType, void* out) {
    fill_rows<DType::kFloat8>(key, first_row, count, cols, static_cast<std::byte*>(out));
  };
  return scaled_matrix({rows, cols, read_codes}, {scaling, std::move(scales)});
}

}  // namespace warploom
