// Linear layers of random weights, and their products in float64.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "backend/backend.h"

namespace warploom {

struct LinearShape {
  int outputs;  // Before gating.
  int inputs;
  bool bias = false;
  Activation activation = Activation::kNone;
  bool gated = false;
  Role role = Role::kHidden;
  bool adds = false;
};

struct Form {
  Quantization quantization = Quantization::kNone;
  Scaling stored = Scaling::kNone;
  Writer writer = Writer::kNorm;
  Quantization next = Quantization::kNone;  // Of a weight that reads the result.
  Int4Form int4;  // With Quantization::kInt4. Each weight draws its own order.
};

// A layer as a checkpoint has it. Its results are about as large as its inputs.
class TestLinear {
 public:
  TestLinear(const LinearShape& shape, const Form& form, uint64_t seed);

  LinearSource source() const;  // Valid while this stays where it is.
  // By the values that the back end should hold.
  std::vector<double> times(const std::vector<double>& x) const;
  // What the target's product makes of a row of inputs, if the weight is in INT4 or INT8.
  std::vector<double> integer_input(std::span<const float> x) const;

 private:
  void store_in_float8();
  void store_in_mxfp4();
  void store_in_int8();
  void store_in_int4();
  float scale(int row, int block) const;

  LinearShape shape_;
  Form form_;
  uint64_t seed_;
  std::vector<float> bias_;
  std::vector<float> stored_;  // Values, or FP8 codes.
  std::vector<uint8_t> mx_codes_;
  std::vector<uint8_t> mx_exponents_;
  std::vector<uint8_t> integers_;  // INT8 codes, or pairs of INT4 codes.
  std::vector<float> scales_;      // Of those.
  std::vector<uint8_t> zeros_;
  std::shared_ptr<std::vector<int32_t>> order_;  // INT4, also if it does not reorder.
  std::vector<float> held_;
};

// The relative error that the target's multipliers add to a product with `in`.
double truncation(const Matrix& in);

}  // namespace warploom
