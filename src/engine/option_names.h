// How users spell the values of EngineOptions, in flags and in the libraries alike.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "engine/engine.h"

namespace warploom {

template <typename Value>
struct OptionNames {
  std::map<std::string, Value> values;
  std::string_view usual;  // For an error message.
};

inline OptionNames<Device> device_names() {
  return {{{"auto", Device::kAuto}, {"cpu", Device::kCpu}, {"cuda", Device::kCuda}},
          "auto, cpu or cuda"};
}

inline OptionNames<std::optional<DType>> dtype_names() {
  return {{{"auto", std::nullopt},
           {"bfloat16", DType::kBFloat16},
           {"float16", DType::kFloat16},
           {"half", DType::kFloat16},
           {"float32", DType::kFloat32},
           {"float", DType::kFloat32}},
          "auto, bfloat16, float16 or float32"};
}

inline OptionNames<Quantization> quantization_names() {
  return {{{"none", Quantization::kNone},
           {"fp8", Quantization::kFloat8},
           {"int8", Quantization::kInt8},
           {"int4", Quantization::kInt4}},
          "none, fp8, int8 or int4"};
}

inline OptionNames<Speculation> speculation_names() {
  return {{{"none", Speculation::kNone},
           {"ngram", Speculation::kNgram},
           {"draft", Speculation::kDraft},
           {"eagle3", Speculation::kEagle3},
           {"mtp", Speculation::kMtp}},
          "none, ngram, draft, eagle3 or mtp"};
}

inline OptionNames<bool> float8_cache_names() {
  return {{{"auto", false}, {"fp8", true}, {"fp8_e4m3", true}, {"fp8_e4m3fn", true}},
          "auto or fp8"};
}

}  // namespace warploom
