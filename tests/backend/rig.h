// One suite of operation tests runs on every device, instruction set and dtype. Inputs are random,
// outputs are poisoned first, references are float64, and invariance compares bits.
#pragma once

#include <gtest/gtest.h>

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "backend/backend.h"

namespace warploom {

struct Target {
  bool cuda = false;
  std::string instruction_set;  // Of the CPU.
  DType dtype = DType::kBFloat16;
};

std::vector<Target> cpu_targets();
std::vector<Target> all_targets();
std::string target_name(const testing::TestParamInfo<Target>& info);
void PrintTo(const Target& target, std::ostream* out);  // NOLINT(readability-identifier-naming)

class BackendTest : public testing::TestWithParam<Target> {
 public:
  // In the target's dtype.
  static std::unique_ptr<Backend> make_backend(BackendOptions options);
  static std::unique_ptr<Backend> make_backend(StepLimits limits, CacheSpec cache = {1, 1, 64},
                                               int vocabulary = 64, int query_heads = 1,
                                               bool float8_cache = false);
  // Normal values that the dtype holds exactly.
  static std::vector<float> noise(size_t count, uint64_t seed, float deviation = 1);
  // Bounds the relative error of a result that was rounded to the dtype once.
  static double rounding();
  // If not, FP8 weights take their inputs as they are.
  static bool has_codes();
  // Those of inputs that the target has, besides none.
  static std::vector<Quantization> quantizations();
  // The multiplications that a reference may spend on one case. Beyond them it takes a sample.
  static double reference_budget() { return GetParam().cuda ? 1e9 : 3e7; }

 protected:
  void SetUp() override;
};

// For suites in which dozens of cases run the same kernels. Under ASan, where that takes minutes, a
// case runs on every other instruction set, in one dtype. Sets and dtypes take turns among cases.
class LargeBackendTest : public BackendTest {
 protected:
  void SetUp() override;
};

#define INSTANTIATE_FOR_ALL_TARGETS(suite) \
  INSTANTIATE_TEST_SUITE_P(On, suite, testing::ValuesIn(all_targets()), target_name)
#define INSTANTIATE_FOR_THE_CPU(suite) \
  INSTANTIATE_TEST_SUITE_P(On, suite, testing::ValuesIn(cpu_targets()), target_name)

// A step of one sequence from position 0, for operations that do not touch the cache.
Step plain_step(int rows);

void poison(Backend& backend, const Matrix& matrix);

// ‖actual − expected‖ / ‖expected‖; NaN if any value is.
double relative_error(std::span<const float> actual, std::span<const double> expected);

// Holds many vectors to one bound on their relative errors. A failure says how many exceed it,
// which ones, and where the worst is furthest off.
class ErrorBound {
 public:
  explicit ErrorBound(double bound) : bound_(bound) {}

  void add(const std::string& place, std::span<const float> actual,
           std::span<const double> expected);
  // Also records the worst error's share of the bound, for --gtest_output.
  testing::AssertionResult holds() const;

 private:
  double bound_;
  int count_ = 0;
  std::vector<std::string> exceeding_;
  double worst_ = -1;
  std::string worst_place_;
};

// With `cols`, a failure names rows and columns.
testing::AssertionResult same_bits(std::span<const float> a, std::span<const float> b,
                                   size_t cols = 0);

testing::AssertionResult all_finite(std::span<const float> values, size_t cols);

// Over the length of `b`. Four sums at once make the references several times faster.
template <typename T>
double dot(std::span<const T> a, std::span<const double> b) {
  double sums[4] = {};
  size_t i = 0;
  for (; i + 4 <= b.size(); i += 4) {
    sums[0] += a[i] * b[i];
    sums[1] += a[i + 1] * b[i + 1];
    sums[2] += a[i + 2] * b[i + 2];
    sums[3] += a[i + 3] * b[i + 3];
  }
  for (; i < b.size(); ++i) sums[0] += a[i] * b[i];
  return sums[0] + sums[1] + sums[2] + sums[3];
}

// Rows [first, first + count) of a dense matrix.
inline std::span<const float> rows_of(const std::vector<float>& values, size_t cols, size_t first,
                                      size_t count = 1) {
  return std::span(values).subspan(first * cols, count * cols);
}

}  // namespace warploom
