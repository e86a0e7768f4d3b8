#include "checkpoint/rounding.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <vector>

#include "checkpoint/integer_matrix.h"

namespace warploom {
namespace {

// Every processor has four lanes, so all give the same codes.
constexpr int kLanes = 4;
using Lanes = float __attribute__((vector_size(kLanes * sizeof(float))));

constexpr float kLargestCode = 15;
// Of the scale that just spans a group. The longer the group, the more it gains by clipping.
constexpr std::array kScaleFactors = {1.04F, 1.0F, 0.97F, 0.94F, 0.9F, 0.85F};

Lanes load(const float* values) {
  Lanes lanes;
  std::memcpy(&lanes, values, sizeof lanes);
  return lanes;
}

// These three take a float or Lanes. A NaN in `a` gives `b`.
auto lesser(auto a, auto b) { return a < b ? a : b; }
auto greater(auto a, auto b) { return a > b ? a : b; }
auto nearest(auto value) { return (value + 0x1.8p23F) - 0x1.8p23F; }

float across(Lanes lanes, float (*combine)(float, float)) {
  return combine(combine(lanes[0], lanes[1]), combine(lanes[2], lanes[3]));
}

struct Grid {
  float scale = 0;
  float zero = 0;
};

// Code less zero.
class Stepper {
 public:
  explicit Stepper(Grid grid)
      : inverse_(1 / grid.scale),
        least_(Lanes{} - grid.zero),
        most_(Lanes{} + (kLargestCode - grid.zero)) {}

  Lanes operator()(Lanes values) const {
    return nearest(lesser(greater(values * inverse_, least_), most_));
  }

 private:
  float inverse_;
  Lanes least_;
  Lanes most_;
};

// An error counts for more on a large weight, as a model suffers most where those are clipped.
float error_of(const float* values, const float* importance, int count, Grid grid) {
  const Stepper steps(grid);
  Lanes sum{};
  for (int i = 0; i < count; i += kLanes) {
    const Lanes lanes = load(values + i);
    const Lanes error = steps(lanes) * grid.scale - lanes;
    sum += error * error * load(importance + i);
  }
  return (sum[0] + sum[1]) + (sum[2] + sum[3]);
}

Grid best_grid(const float* values, int count, Int4Zeros zeros, float* importance) {
  Lanes lows{};
  Lanes highs{};
  for (int i = 0; i < count; i += kLanes) {
    lows = lesser(load(values + i), lows);
    highs = greater(load(values + i), highs);
  }
  const float low = across(lows, lesser<float, float>);
  const float high = across(highs, greater<float, float>);
  const float typical = (high - low) / 4;
  for (int i = 0; i < count; ++i) importance[i] = typical + std::abs(values[i]);

  const bool fitted = zeros == Int4Zeros::kFitted;
  const float spanning = fitted ? (high - low) / kLargestCode : std::max(high / 7, low / -8);
  Grid best{std::numeric_limits<float>::quiet_NaN(), kInt4Middle};
  float least = std::numeric_limits<float>::infinity();
  for (const float factor : kScaleFactors) {
    Grid grid{portable_scale(spanning * factor), kInt4Middle};
    if (fitted) {
      const float centred = (kLargestCode - (low + high) / grid.scale) / 2;
      grid.zero = nearest(lesser(greater(centred, 0.0F), kLargestCode));
    }
    if (const float error = error_of(values, importance, count, grid); error < least) {
      least = error;
      best = grid;
    }
  }
  return best;
}

void write_codes(const float* values, int count, Grid grid, uint8_t* __restrict codes) {
  const Stepper steps(grid);
  for (int first = 0; first < count; first += kInt4Unit, codes += kInt4Unit / 2) {
    std::array<float, kInt4Unit> unit;
    for (int i = 0; i < kInt4Unit; i += kLanes) {
      const Lanes lanes = steps(load(values + first + i)) + grid.zero;
      std::memcpy(&unit[i], &lanes, sizeof lanes);
    }
    for (size_t i = 0; i < kInt4Unit / 2; ++i) {
      codes[i] = static_cast<uint8_t>(static_cast<int>(unit[2 * i] + 16 * unit[2 * i + 1]));
    }
  }
}

}  // namespace

float portable_scale(float scale) {
  if (std::isnan(scale)) return scale;
  float bounded = std::clamp(scale, 0x1p-24F, 0x1.fep15F);
  // Below this, FP16's steps are the wider.
  if (bounded < 0x1p-17F) bounded = std::ceil(bounded * 0x1p24F) * 0x1p-24F;
  return std::bit_cast<float>((std::bit_cast<uint32_t>(bounded) + 0xffffU) & 0xffff0000U);
}

std::optional<Int4Form> int4_form_for(int cols, int whole_cols) {
  constexpr int kWideGroup = 128;
  constexpr int kWideCols = 2048;
  if (cols % kInt4Unit != 0) return std::nullopt;
  const bool wide = whole_cols >= kWideCols && cols % kWideGroup == 0;
  return Int4Form{cols, wide ? kWideGroup : kInt4Unit};
}

MatrixSource rounded_to_int4(const MatrixSource& source, const Int4Form& form, Int4Zeros zeros) {
  const auto read = [read_values = source.read, form, kind = zeros](
                        int first_row, int rows, uint8_t* codes, float* scales, uint8_t* points) {
    constexpr int kChunkRows = 16;
    const size_t cols = form.places;
    std::vector<float> values(cols * std::min(rows, kChunkRows));
    std::vector<float> importance(form.group);
    for (int row = 0; row < rows; ++row, codes += cols / 2) {
      if (row % kChunkRows == 0) {
        read_values(first_row + row, std::min(rows - row, kChunkRows), DType::kFloat32,
                    values.data());
      }
      for (int first = 0; first < form.places; first += form.group) {
        const float* group = &values[row % kChunkRows * cols + first];
        const int count = std::min(form.group, form.places - first);
        const Grid grid = best_grid(group, count, kind, importance.data());
        write_codes(group, count, grid, codes + first / 2);
        *scales++ = grid.scale;
        *points++ = static_cast<uint8_t>(grid.zero);
      }
    }
  };
  return int4_matrix(source.rows, source.cols, {form, nullptr, read});
}

}  // namespace warploom
