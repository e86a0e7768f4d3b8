#include "backend/codes.h"

#include <algorithm>
#include <cmath>
#include <cstring>

namespace warploom {
namespace {

template <typename T>
float largest_of(std::span<const T> values) {
  double largest = 0;
  for (const T value : values) largest = std::max<double>(largest, std::abs(value));
  return static_cast<float>(largest);
}

// Calls visit(first, count) for each run of each row.
template <typename Visit>
void for_each_run(size_t values, size_t cols, size_t run, Visit visit) {
  for (size_t row = 0; row < values; row += cols) {
    for (size_t col = 0; col < cols; col += run) visit(row + col, std::min(run, cols - col));
  }
}

}  // namespace

int run_of(const Codes& codes, int cols) {
  if (codes.scaling == Scaling::kRows) return cols;
  return codes.quantization == Quantization::kInt8 ? kInt8Block : kFloat8Block;
}

std::vector<float> quantized(std::span<const float> values, int cols, int run,
                             Quantization quantization) {
  std::vector<float> result(values.begin(), values.end());
  if (quantization == Quantization::kNone) return result;
  const bool integers = quantization == Quantization::kInt8;
  for_each_run(values.size(), cols, run, [&](size_t first, size_t count) {
    const float largest = largest_of(values.subspan(first, count));
    const float scale = integers ? int8_scale(largest) : float8_scale(largest);
    for (float& value : std::span(result).subspan(first, count)) {
      const float code = value * (1 / scale);
      value = scale * (integers ? std::nearbyint(code) : to_float(from_float<Float8>(code)));
    }
  });
  return result;
}

std::vector<double> as_cached(std::vector<double> head) {
  const float scale = to_float(cache_scale(largest_of<double>(head)));
  for (double& value : head) {
    value = double{scale} * to_float(from_float<Float8>(static_cast<float>(value) * (1 / scale)));
  }
  return head;
}

testing::AssertionResult holds_codes_of(std::span<const float> actual, std::span<const float> plain,
                                        int cols, const Codes& codes, double rounding) {
  if (actual.size() != plain.size()) return testing::AssertionFailure() << "the sizes differ";
  const bool integers = codes.quantization == Quantization::kInt8;
  testing::AssertionResult result = testing::AssertionSuccess();
  for_each_run(plain.size(), cols, run_of(codes, cols), [&](size_t first, size_t count) {
    const double largest = largest_of(plain.subspan(first, count));
    const double top = largest_of(actual.subspan(first, count));
    const double scale = top / (integers ? kLargestInt8 : kLargestFloat8);
    for (size_t i = first; result && i < first + count; ++i) {
      const double code = actual[i] / scale;
      const double nearest =
          integers ? std::round(code) : to_float(from_float<Float8>(static_cast<float>(code)));
      const double half_step = integers ? 0.5 : std::max(std::abs(code) * 0x1p-4, 0x1p-10);
      // FP16 rounds the smallest values by more than `rounding`.
      const double slack = 2 * rounding * std::abs(plain[i]) + 0x1p-24;
      const bool is_code = std::abs(code - nearest) <= 1e-5 * std::abs(nearest);
      const bool is_near = std::abs(actual[i] - plain[i]) <= half_step * scale + slack;
      if (!is_code || !is_near || std::abs(top - largest) > 2 * rounding * largest) {
        result = testing::AssertionFailure()
                 << "row " << i / cols << ", column " << i % cols << ": " << actual[i] << " for "
                 << plain[i] << ", in a run that reaches " << top << " for " << largest;
      }
    }
  });
  return result;
}

const Linear& pack_reader(Backend& backend, int inputs, Quantization quantization) {
  const auto zeros = [inputs](int, int rows, DType dtype, void* out) {
    std::memset(out, 0, size_of(dtype) * rows * inputs);
  };
  return backend.pack({.weight = {8, inputs, zeros}, .quantization = quantization});
}

}  // namespace warploom
