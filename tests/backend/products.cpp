#include "backend/products.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "backend/codes.h"
#include "backend/rig.h"

namespace warploom {
namespace {

double activate(Activation activation, double x) {
  if (activation == Activation::kNone) return x;
  if (activation == Activation::kSilu) return x / (1 + std::exp(-x));
  return x / 2 * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x)));
}

double gate_by(Activation activation, double gate, double up) {
  if (activation != Activation::kClampedSwiglu) return activate(activation, gate) * up;
  gate = std::min(gate, 7.0);
  return gate / (1 + std::exp(-1.702 * gate)) * (std::clamp(up, -7.0, 7.0) + 1);
}

// A sign, two bits of exponent and one of mantissa.
double float4_value(unsigned code) {
  const int exponent = static_cast<int>(code / 2 % 4);
  const double half = code % 2 * 0.5;
  const double magnitude = exponent == 0 ? half : (1 + half) * (1 << (exponent - 1));
  return code < 8 ? magnitude : -magnitude;
}

}  // namespace

TestLinear::TestLinear(const LinearShape& shape, const Form& form, uint64_t seed)
    : shape_(shape),
      form_(form),
      seed_(mix_bits(seed)),
      bias_(BackendTest::noise(shape.bias ? shape.outputs : 0, seed_ + 1)) {
  if (form.quantization == Quantization::kMxFloat4) {
    store_in_mxfp4();
    return;
  }
  stored_ = BackendTest::noise(static_cast<size_t>(shape.outputs) * shape.inputs, seed_,
                               1 / std::sqrt(static_cast<float>(shape.inputs)));
  if (form.stored == Scaling::kNone) {
    held_ = quantized(stored_, shape.inputs, shape.inputs, form.quantization);
  } else {
    store_in_float8();
  }
}

void TestLinear::store_in_float8() {
  held_.reserve(stored_.size());
  for (int row = 0; row < shape_.outputs; ++row) {
    for (int col = 0; col < shape_.inputs; ++col) {
      const float own_scale = scale(row, col / kFloat8Block);
      float& value = stored_[held_.size()];
      value = to_float(from_float<Float8>(value / own_scale));
      held_.push_back(value * own_scale);
    }
  }
}

// Four exponents within FP16's range. Now and then comes the one that counts as zero, or a block of
// zeros with one past that range.
void TestLinear::store_in_mxfp4() {
  const int highest = -1 - std::ilogb(shape_.inputs) / 2;
  const size_t blocks = static_cast<size_t>(shape_.outputs) * shape_.inputs / kMxBlock;
  held_.reserve(blocks * kMxBlock);
  for (uint64_t counter = mix_bits(seed_); mx_exponents_.size() < blocks;) {
    const uint64_t bits = mix_bits(counter++);
    const bool vanishes = bits / 4 % 16 == 0;
    const bool is_empty = bits / 4 % 16 == 1;
    const int exponent = is_empty ? 20 : highest - static_cast<int>(bits % 4);
    const double factor = vanishes ? 0 : std::ldexp(1.0, exponent);
    mx_exponents_.push_back(vanishes ? 0 : exponent + 127);
    for (int i = 0; i < kMxBlock / 2; ++i) {
      const uint8_t pair = mx_codes_.emplace_back(is_empty ? 0 : mix_bits(counter++));
      held_.push_back(static_cast<float>(float4_value(pair % 16) * factor));
      held_.push_back(static_cast<float>(float4_value(pair / 16) * factor));
    }
  }
}

float TestLinear::scale(int row, int block) const {
  const int which = form_.stored == Scaling::kRows ? row : row / kScaleRunRows * 1000 + block;
  return (1 + static_cast<float>(mix_bits(seed_ + which) % 1000) / 100) /
         (100 * std::sqrt(static_cast<float>(shape_.inputs)));
}

LinearSource TestLinear::source() const {
  const MatrixSource stored = source_of(stored_, shape_.outputs, shape_.inputs);
  MatrixSource weight = source_of(held_, shape_.outputs, shape_.inputs);
  if (form_.quantization == Quantization::kMxFloat4) {
    weight.read_mx = [this](size_t first_row, size_t rows, uint8_t* codes, uint8_t* exponents) {
      const size_t first = first_row * shape_.inputs;
      const size_t count = rows * shape_.inputs;
      std::copy_n(&mx_codes_[first / 2], count / 2, codes);
      std::copy_n(&mx_exponents_[first / kMxBlock], count / kMxBlock, exponents);
    };
  } else if (form_.stored == Scaling::kNone) {
    weight = stored;
  } else {
    weight.read = [codes = stored.read, values = weight.read](int first_row, int rows, DType dtype,
                                                              void* out) {
      (dtype == DType::kFloat8 ? codes : values)(first_row, rows, dtype, out);
    };
    weight.scaling = form_.stored;
    weight.scale = [this](int row, int block) { return scale(row, block); };
  }
  return {weight, bias_, shape_.activation, shape_.gated, form_.quantization, shape_.adds};
}

std::vector<double> TestLinear::times(const std::vector<double>& x) const {
  std::vector<double> y(shape_.outputs);
  for (int n = 0; n < shape_.outputs; ++n) {
    y[n] = dot(rows_of(held_, shape_.inputs, n), x) + (shape_.bias ? bias_[n] : 0);
  }
  const int width = shape_.gated ? shape_.outputs / 2 : shape_.outputs;
  for (int n = 0; n < width; ++n) {
    y[n] = shape_.gated ? gate_by(shape_.activation, y[n], y[n + width])
                        : activate(shape_.activation, y[n]);
  }
  y.resize(width);
  return y;
}

// Hopper's FP8 products cut their sum to 14 bits at every 32 inputs, until a scale ends the run.
double truncation(const Matrix& in) {
  if (!BackendTest::GetParam().cuda || in.codes.scaling == Scaling::kNone) return 0;
  return 0x1p-14 * ceil_div(run_of(in.codes, in.cols), 32);
}

}  // namespace warploom
