#include "checkpoint/noise.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <memory>
#include <numeric>
#include <string>
#include <utility>
#include <vector>

#include "base/math.h"
#include "checkpoint/float8_weights.h"
#include "checkpoint/integer_matrix.h"
#include "checkpoint/mxfp4_weights.h"
#include "checkpoint/rounding.h"

namespace warploom {
namespace {

// A row is a chain of runs, each copied from a random place in a pool that stays in the L2 cache.
// One hash then serves a cache line, and nothing is converted.
constexpr size_t kRunValues = 32;
constexpr size_t kPoolStarts = size_t{1} << 16;
// The noise ends at 3.47 deviations.
constexpr float kNoiseScale = float8_scale(3.5F * kNoiseDeviation);

constexpr float kInt8NoiseScale = int8_scale(3.5F * kNoiseDeviation);
constexpr float kInt4NoiseScale = scale_for(3.5F * kNoiseDeviation, 7);

float bell(uint64_t counter) {
  const uint64_t bits = mix_bits(counter);
  float sum = 0;  // Of four uniform values in (-1, 1), so its variance is 4/3.
  for (int shift = 0; shift < 64; shift += 16) {
    sum += (static_cast<float>((bits >> shift) & 0xffff) + 0.5F) * 0x1p-15F - 1;
  }
  return sum * std::sqrt(0.75F) * kNoiseDeviation;
}

std::vector<std::byte> make_pool(DType dtype) {
  std::vector<float> values(kPoolStarts + kRunValues);
  for (size_t i = 0; i < values.size(); ++i) {
    values[i] = bell(i);
    if (dtype == DType::kFloat8) values[i] /= kNoiseScale;
  }
  std::vector<std::byte> pool(values.size() * size_of(dtype));
  convert(values.data(), DType::kFloat32, pool.data(), dtype, values.size());
  return pool;
}

// A byte is one code, or two in INT4. The second half mirrors the first, so the mean is zero.
std::vector<std::byte> make_integer_pool(bool int4) {
  std::vector<std::byte> pool(kPoolStarts + kRunValues);
  for (size_t i = 0; i < pool.size(); ++i) {
    const size_t twin = i % (kPoolStarts / 2);
    const auto code = [&](size_t counter, float scale) {
      return (i / (kPoolStarts / 2) == 1 ? -1 : 1) * std::lround(bell(counter) / scale);
    };
    pool[i] =
        static_cast<std::byte>(int4 ? kInt4Middle + code(2 * twin, kInt4NoiseScale) +
                                          16 * (kInt4Middle + code(2 * twin + 1, kInt4NoiseScale))
                                    : code(twin, kInt8NoiseScale));
  }
  return pool;
}

template <size_t kValueBytes>
void fill_from(const std::vector<std::byte>& pool, uint64_t key, size_t first_row, size_t rows,
               size_t cols, std::byte* out) {
  constexpr size_t kRunBytes = kRunValues * kValueBytes;
  const std::byte* values = pool.data();
  const auto run = [values](uint64_t counter) {
    return values + mix_bits(counter) % kPoolStarts * kValueBytes;
  };
  const size_t tail_bytes = cols % kRunValues * kValueBytes;
  uint64_t counter = key + first_row * ceil_div(cols, kRunValues);
  for (size_t row = 0; row < rows; ++row) {
    for (size_t i = 0; i < cols / kRunValues; ++i, out += kRunBytes) {
      std::memcpy(out, run(counter++), kRunBytes);
    }
    if (tail_bytes > 0) std::memcpy(out, run(counter++), tail_bytes);
    out += tail_bytes;
  }
}

template <DType kDType>
void fill_rows(uint64_t key, size_t first_row, size_t rows, size_t cols, std::byte* out) {
  static const std::vector<std::byte> pool = make_pool(kDType);
  fill_from<size_of(kDType)>(pool, key, first_row, rows, cols, out);
}

void fill_scales(uint64_t key, float usual, size_t first, size_t count, float* scales) {
  std::array<float, 16> choices;
  for (size_t i = 0; i < choices.size(); ++i) {
    choices[i] = portable_scale(usual * (0.75F + static_cast<float>(i) / 32));
  }
  for (size_t i = 0; i < count; ++i) scales[i] = choices[mix_bits(~key + first + i) % 16];
}

MatrixSource int8_noise(uint64_t key, int rows, int cols) {
  return int8_matrix(rows, cols, [=](int first_row, int count, int8_t* codes, float* scales) {
    static const std::vector<std::byte> pool = make_integer_pool(false);
    fill_from<1>(pool, key, first_row, count, cols, reinterpret_cast<std::byte*>(codes));
    fill_scales(key, kInt8NoiseScale, first_row, count, scales);
  });
}

MatrixSource int4_noise(uint64_t key, int rows, int cols, int group, bool shuffled) {
  const int places = round_up(cols, kInt4Unit);
  Int4Source source{{places, std::min(group, places)}};
  const size_t groups = source.form.groups();
  source.read = [=](int first_row, int count, uint8_t* codes, float* scales, uint8_t* zeros) {
    static const std::vector<std::byte> pool = make_integer_pool(true);
    fill_from<1>(pool, key, first_row, count, places / 2, reinterpret_cast<std::byte*>(codes));
    fill_scales(key, kInt4NoiseScale, first_row * groups, count * groups, scales);
    std::fill_n(zeros, count * groups, kInt4Middle);
  };
  shuffled = shuffled && groups > 1;
  if (shuffled || places > cols) {
    std::vector<int32_t> order(places, -1);
    std::iota(order.begin(), order.begin() + cols, 0);
    for (int i = 1; shuffled && i < cols; ++i) std::swap(order[i], order[mix_bits(i) % (i + 1)]);
    source.form.reorders = true;
    source.order = std::make_shared<const std::vector<int32_t>>(std::move(order));
  }
  return int4_matrix(rows, cols, std::move(source));
}

uint64_t key_of(std::string_view name) {
  uint64_t key = 0;
  for (const char c : name) key = mix_bits(key + static_cast<unsigned char>(c));
  return key;
}

MatrixSource amplified(const MatrixSource& source, float gain) {
  return {source.rows, source.cols, [source, gain](int first, int rows, DType dtype, void* out) {
            std::vector<float> values(source.cols);
            auto* to = static_cast<std::byte*>(out);
            for (int row = 0; row < rows; ++row, to += values.size() * size_of(dtype)) {
              source.read(first + row, 1, DType::kFloat32, values.data());
              for (float& value : values) value *= gain;
              convert(values.data(), DType::kFloat32, to, dtype, values.size());
            }
          }};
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

MatrixSource mx_noise_matrix(std::string_view name, int rows, int cols) {
  // The codes' root mean square is 2.93. Times 2^-7, or one time in four 2^-8, that is 0.0206.
  constexpr uint8_t kExponent = 120;
  const uint64_t key = key_of(name);
  const size_t blocks = cols / kMxBlock;
  return mx_matrix(rows, cols, [=](int first_row, int count, uint8_t* codes, uint8_t* exponents) {
    const uint64_t first = key + 2 * blocks * first_row;
    const size_t total = count * blocks;
    for (size_t i = 0; i < total; ++i) {
      const std::array bits = {mix_bits(first + 2 * i), mix_bits(first + 2 * i + 1)};
      static_assert(sizeof bits == kMxBlock / 2);
      std::memcpy(codes + i * sizeof bits, bits.data(), sizeof bits);
      exponents[i] = (bits[0] ^ bits[1]) % 4 == 0 ? kExponent - 1 : kExponent;
    }
  });
}

MatrixSource noise_matrix(const TensorSpec& tensor, const NoiseForm& form) {
  const auto& [stored_name, kind, rows, cols, part, cut, factor, offset] = tensor;
  const std::string name =
      part ? fmt::format("{}.{}.{}", stored_name, part->slice, part->phase) : stored_name;
  if (form.mxfp4) return mx_noise_matrix(name, rows, cols);
  if (form.int4_group > 0)
    return int4_noise(key_of(name), rows, cols, form.int4_group, form.reorders);
  if (form.int8) return int8_noise(key_of(name), rows, cols);
  if (form.float8 != Scaling::kNone) return float8_noise_matrix(name, rows, cols, form.float8);
  const MatrixSource plain = noise_matrix(name, rows, cols);
  return form.gain == 1 ? plain : amplified(plain, form.gain);
}

}  // namespace warploom
