#pragma once

#include "backend/quantization.h"

namespace warploom {

// What weights become while they load. Those that are stored in 4 bits always stay so.
struct Conversion {
  Quantization layers = Quantization::kNone;
  Quantization head = Quantization::kNone;
};

// For `--quantization`.
constexpr Conversion conversion_for(Quantization asked, bool on_gpu) {
  const bool integers = asked == Quantization::kInt8 || asked == Quantization::kInt4;
  return {asked, integers && !on_gpu ? Quantization::kInt8 : Quantization::kNone};
}

}  // namespace warploom
