#include "backend/rig.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdlib>
#include <limits>
#include <string_view>

#include "base/process.h"
#include "cpu/cpu_backend.h"
#include "cuda/cuda_backend.h"
#include "cuda/devices.h"
#include "cuda/sizer.h"

namespace warploom {
namespace {

#ifdef __SANITIZE_ADDRESS__
constexpr bool kSanitized = true;
#else
constexpr bool kSanitized = false;
#endif

constexpr std::array kCpuDtypes{DType::kFloat32, DType::kFloat16, DType::kBFloat16};

std::string name_of(const Target& target) {
  return (target.cuda ? "cuda" : "cpu_" + target.instruction_set) + "_" +
         std::string(name_of(target.dtype));
}

std::string first_and_last(std::span<const std::string> places) {
  constexpr size_t kFirst = 6;
  if (places.size() <= kFirst) return fmt::to_string(fmt::join(places, "; "));
  return fmt::format("{}; ...; {}", fmt::join(places.first(kFirst), "; "), places.back());
}

// Of `size` elements in rows of `cols`, or in one row. Describes the first that fails in each row.
template <typename Holds, typename Describe>
testing::AssertionResult holds_everywhere(size_t size, size_t cols, Holds holds,
                                          Describe describe) {
  if (cols == 0) cols = size;
  size_t failures = 0;
  std::vector<std::string> rows;
  for (size_t i = 0, next_row = 0; i < size; ++i) {
    if (holds(i)) continue;
    ++failures;
    if (i / cols < next_row) continue;
    rows.push_back(fmt::format("row {}, column {}: {}", i / cols, i % cols, describe(i)));
    next_row = i / cols + 1;
  }
  if (failures == 0) return testing::AssertionSuccess();
  return testing::AssertionFailure()
         << fmt::format("{} elements fail, in {} of {} rows: {}", failures, rows.size(),
                        size / cols, first_and_last(rows));
}

}  // namespace

std::vector<Target> cpu_targets() {
  std::vector<Target> targets;
  for (const std::string& instruction_set : cpu_instruction_sets()) {
    for (const DType dtype : kCpuDtypes) targets.push_back({false, instruction_set, dtype});
  }
  return targets;
}

std::vector<Target> all_targets() {
  std::vector<Target> targets = cpu_targets();
  targets.insert(targets.begin(), {{true, "", DType::kBFloat16}, {true, "", DType::kFloat16}});
  return targets;
}

std::string target_name(const testing::TestParamInfo<Target>& info) { return name_of(info.param); }

void PrintTo(const Target& target, std::ostream* out) { *out << name_of(target); }

void BackendTest::SetUp() {
  if (!GetParam().cuda) return;
  if (const auto reason = cuda_unavailable()) GTEST_SKIP() << *reason;
  if (GetParam().dtype == DType::kBFloat16 && !visible_card(0).shape.kernels.has_bfloat16()) {
    GTEST_SKIP() << "this GPU has no bfloat16";
  }
}

void LargeBackendTest::SetUp() {
  BackendTest::SetUp();
  if (!kSanitized || GetParam().cuda) return;
  const std::string_view name = testing::UnitTest::GetInstance()->current_test_info()->name();
  const std::vector<std::string> sets = cpu_instruction_sets();
  const size_t turn = std::hash<std::string_view>{}(name.substr(0, name.find('/'))) +
                      (std::ranges::find(sets, GetParam().instruction_set) - sets.begin());
  if (turn % 2 != 0 || GetParam().dtype != kCpuDtypes[turn % kCpuDtypes.size()]) GTEST_SKIP();
}

std::unique_ptr<Backend> BackendTest::make_backend(StepLimits limits, CacheSpec cache,
                                                   int vocabulary, int query_heads,
                                                   bool float8_cache) {
  return make_backend({.float8_cache = float8_cache,
                       .limits = limits,
                       .cache = std::move(cache),
                       .query_heads = query_heads,
                       .vocabulary = vocabulary});
}

std::unique_ptr<Backend> BackendTest::make_backend(BackendOptions options) {
  options.dtype = GetParam().dtype;
  options.threads = 2;
  if (GetParam().cuda) return make_cuda_backend(options);
  set_environment_variable("WARPLOOM_CPU_ISA", GetParam().instruction_set);
  return make_cpu_backend(options);
}

std::vector<float> BackendTest::noise(size_t count, uint64_t seed, float deviation) {
  std::vector<float> values(count);
  const uint64_t key = mix_bits(seed);
  for (size_t i = 0; i < count; ++i) {
    // The sum of four uniform 16-bit numbers is close enough to normal.
    const uint64_t bits = mix_bits(key + i);
    const uint64_t sum =
        (bits & 0xffff) + (bits >> 16 & 0xffff) + (bits >> 32 & 0xffff) + (bits >> 48);
    values[i] = (static_cast<float>(sum) - 131070.0F) / 37837.0F * deviation;
  }
  std::vector<std::byte> rounded(count * size_of(GetParam().dtype));
  convert(values.data(), DType::kFloat32, rounded.data(), GetParam().dtype, count);
  convert(rounded.data(), GetParam().dtype, values.data(), DType::kFloat32, count);
  return values;
}

double BackendTest::rounding() {
  switch (GetParam().dtype) {
    case DType::kBFloat16:
      return 0x1p-8;
    case DType::kFloat16:
      return 0x1p-11;
    default:
      return 0x1p-18;  // Here the sums' own rounding dominates.
  }
}

bool BackendTest::has_codes() {
  return !GetParam().cuda || visible_card(0).shape.kernels.has_float8();
}

std::vector<Quantization> BackendTest::quantizations() {
  if (!has_codes()) return {};
  if (GetParam().cuda) return {Quantization::kFloat8};
  return {Quantization::kFloat8, Quantization::kInt8};
}

Step plain_step(int rows) {
  Step step;
  step.sequences.push_back({.rows = rows});
  step.tokens.assign(rows, 0);
  step.pages.assign(ceil_div(rows, kPageTokens), 0);
  return step;
}

void poison(Backend& backend, const Matrix& matrix) {
  backend.write(matrix, std::vector(static_cast<size_t>(matrix.rows) * matrix.cols,
                                    std::numeric_limits<float>::quiet_NaN()));
}

double relative_error(std::span<const float> actual, std::span<const double> expected) {
  EXPECT_EQ(actual.size(), expected.size());
  double error = 0;
  double size = 0;
  for (size_t i = 0; i < expected.size(); ++i) {
    error += (actual[i] - expected[i]) * (actual[i] - expected[i]);
    size += expected[i] * expected[i];
  }
  return std::sqrt(error / size);
}

void ErrorBound::add(const std::string& place, std::span<const float> actual,
                     std::span<const double> expected) {
  const auto size_of_error = [](double error) {
    return std::isnan(error) ? std::numeric_limits<double>::infinity() : std::abs(error);
  };
  const double error = size_of_error(relative_error(actual, expected));
  ++count_;
  if (error >= bound_) exceeding_.push_back(place);
  if (error <= worst_) return;
  const auto off = [&](size_t i) { return size_of_error(actual[i] - expected[i]); };
  size_t col = 0;
  for (size_t i = 1; i < expected.size(); ++i) {
    if (off(i) > off(col)) col = i;
  }
  worst_ = error;
  worst_place_ = fmt::format("{}, where column {} of {} is {} for {:.8}", place, col,
                             expected.size(), actual[col], expected[col]);
}

testing::AssertionResult ErrorBound::holds() const {
  if (count_ == 0) return testing::AssertionFailure() << "nothing was compared";
  testing::Test::RecordProperty("share_of_bound", fmt::format("{:.3f}", worst_ / bound_));
  if (exceeding_.empty()) return testing::AssertionSuccess();
  return testing::AssertionFailure() << fmt::format(
             "{} of {} exceed a relative error of {:.3}. The worst has {:.3}: {}. They are: {}",
             exceeding_.size(), count_, bound_, worst_, worst_place_, first_and_last(exceeding_));
}

testing::AssertionResult same_bits(std::span<const float> a, std::span<const float> b,
                                   size_t cols) {
  if (a.size() != b.size()) return testing::AssertionFailure() << "the sizes differ";
  return holds_everywhere(
      a.size(), cols,
      [&](size_t i) {
        return std::bit_cast<uint32_t>(a[i]) == std::bit_cast<uint32_t>(b[i]) && !std::isnan(a[i]);
      },
      [&](size_t i) { return fmt::format("{} against {}", a[i], b[i]); });
}

testing::AssertionResult all_finite(std::span<const float> values, size_t cols) {
  return holds_everywhere(
      values.size(), cols, [&](size_t i) { return std::isfinite(values[i]); },
      [&](size_t i) { return fmt::to_string(values[i]); });
}

}  // namespace warploom
