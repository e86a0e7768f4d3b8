#include "backend/products.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>
#include <utility>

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

float rounded_to(DType dtype, float value) {
  float narrow = 0;
  convert(&value, DType::kFloat32, &narrow, dtype, 1);
  convert(&narrow, dtype, &value, DType::kFloat32, 1);
  return value;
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
  if (form.quantization == Quantization::kInt4) {
    store_in_int4();
    return;
  }
  if (form.quantization == Quantization::kInt8 && form.stored != Scaling::kNone) {
    store_in_int8();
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

// Quantizing the values again would change every row: each either has -128 or stays far within 127.
void TestLinear::store_in_int8() {
  uint64_t counter = mix_bits(seed_);
  for (int row = 0; row < shape_.outputs; ++row) {
    const int reach = mix_bits(counter++) % 2 == 0 ? 128 : 90;
    const float own_scale = scales_.emplace_back(scale(row, 0) / 4);
    for (int col = 0; col < shape_.inputs; ++col) {
      const int drawn = static_cast<int>(mix_bits(counter++) % (2 * reach));
      const int code = (col == row % shape_.inputs ? 0 : drawn) - reach;
      integers_.push_back(static_cast<uint8_t>(code));
      held_.push_back(static_cast<float>(code) * own_scale);
    }
  }
}

// Scales have either sign. On a GPU both 16-bit types hold them, and on a CPU they have all of
// FP16's bits. A place without a column has a code like any other.
void TestLinear::store_in_int4() {
  const Int4Form form = form_.int4;
  const Target& target = BackendTest::GetParam();
  uint64_t counter = mix_bits(seed_);
  order_ = std::make_shared<std::vector<int32_t>>(form.places, -1);
  std::vector<int32_t>& order = *order_;
  std::iota(order.begin(), order.begin() + shape_.inputs, 0);
  for (int i = form.places - 1; form.reorders && i > 0; --i) {
    std::swap(order[i], order[mix_bits(counter++) % (i + 1)]);
  }
  const size_t inputs = shape_.inputs;
  held_.resize(shape_.outputs * inputs);
  for (int row = 0; row < shape_.outputs; ++row) {
    for (int place = 0; place < form.places; ++place) {
      if (place % form.group == 0) {
        const uint64_t bits = mix_bits(counter++);
        const float drawn = scale(row, place / form.group) * (bits % 4 == 0 ? -2.5F : 2.5F);
        scales_.push_back(rounded_to(target.cuda ? DType::kBFloat16 : DType::kFloat16, drawn));
        zeros_.push_back(bits / 4 % 16);
      }
      if (place % 2 == 0) integers_.push_back(mix_bits(counter++));
      if (order[place] < 0) continue;
      const int code = place % 2 == 0 ? integers_.back() % 16 : integers_.back() / 16;
      const float value = static_cast<float>(code - zeros_.back()) * scales_.back();
      held_[row * inputs + order[place]] = target.cuda ? rounded_to(target.dtype, value) : value;
    }
  }
}

float TestLinear::scale(int row, int block) const {
  const int run = form_.stored == Scaling::kBlocks ? row / kScaleRunRows : row;
  const int which = form_.stored == Scaling::kRows ? row : run * 1000 + block;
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
  } else if (form_.quantization == Quantization::kInt4) {
    const auto read = [this](size_t first, size_t rows, uint8_t* codes, float* scales,
                             uint8_t* zeros) {
      const size_t bytes = form_.int4.places / 2;
      const size_t groups = form_.int4.groups();
      std::copy_n(&integers_[first * bytes], rows * bytes, codes);
      std::copy_n(&scales_[first * groups], rows * groups, scales);
      std::copy_n(&zeros_[first * groups], rows * groups, zeros);
    };
    weight.int4 = {form_.int4, form_.int4.reorders ? order_ : nullptr, read};
  } else if (form_.stored == Scaling::kNone) {
    weight = stored;
  } else if (form_.quantization == Quantization::kInt8) {
    weight.read_int8 = [this](size_t first, size_t rows, int8_t* codes, float* scales) {
      std::copy_n(&integers_[first * shape_.inputs], rows * shape_.inputs, codes);
      std::copy_n(&scales_[first], rows, scales);
    };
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

std::vector<double> TestLinear::integer_input(std::span<const float> x) const {
  const bool cuda = BackendTest::GetParam().cuda;
  const int cols = shape_.inputs;
  if (form_.quantization == Quantization::kInt8) {
    const std::vector held = quantized(x, cols, cuda ? cols : kInt8Block, Quantization::kInt8);
    return {held.begin(), held.end()};
  }
  std::vector<double> held(x.begin(), x.end());
  if (cuda) return held;
  std::vector<float> placed;
  for (const int32_t col : *order_) placed.push_back(col < 0 ? 0 : x[col]);
  placed = quantized(placed, form_.int4.places, kInt8Block, Quantization::kInt8);
  for (size_t place = 0; const int32_t col : *order_) {
    const float value = placed[place++];
    if (col >= 0) held[col] = value;
  }
  return held;
}

// Hopper's FP8 products cut their sum to 14 bits at every 32 inputs, until a scale ends the run.
double truncation(const Matrix& in) {
  if (!BackendTest::GetParam().cuda || in.codes.scaling == Scaling::kNone) return 0;
  return 0x1p-14 * ceil_div(run_of(in.codes, in.cols), 32);
}

}  // namespace warploom
