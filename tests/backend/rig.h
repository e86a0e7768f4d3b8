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

std::vector<Target> all_targets();
std::string target_name(const testing::TestParamInfo<Target>& info);
void PrintTo(const Target& target, std::ostream* out);  // NOLINT(readability-identifier-naming)

class BackendTest : public testing::TestWithParam<Target> {
 protected:
  void SetUp() override;

  static std::unique_ptr<Backend> make_backend(StepLimits limits, CacheSpec cache = {1, 1, 64},
                                               int vocabulary = 64, int query_heads = 1,
                                               bool float8_cache = false);
  // Normal values that the dtype holds exactly.
  static std::vector<float> noise(size_t count, uint64_t seed, float deviation = 1);
  // Bounds the relative error of a result that was rounded to the dtype once.
  static double rounding();
  // Those that the target has, besides none.
  static std::vector<Quantization> quantizations();
};

#define INSTANTIATE_FOR_ALL_TARGETS(suite) \
  INSTANTIATE_TEST_SUITE_P(On, suite, testing::ValuesIn(all_targets()), target_name)

// `values` must outlive the source.
MatrixSource source_of(const std::vector<float>& values, int rows, int cols);

// A step of one sequence from position 0, for operations that do not touch the cache.
Step plain_step(int rows);

void poison(Backend& backend, const Matrix& matrix);

// ‖actual − expected‖ / ‖expected‖; NaN if any value is.
double relative_error(std::span<const float> actual, std::span<const double> expected);

testing::AssertionResult same_bits(std::span<const float> a, std::span<const float> b);

// Rows [first, first + count) of a dense matrix.
inline std::span<const float> rows_of(const std::vector<float>& values, size_t cols, size_t first,
                                      size_t count = 1) {
  return std::span(values).subspan(first * cols, count * cols);
}

}  // namespace warploom
