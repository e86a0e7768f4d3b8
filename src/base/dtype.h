#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

namespace warploom {

enum class DType : uint8_t { kFloat32, kFloat16, kBFloat16, kFloat8 };

constexpr size_t size_of(DType dtype) {
  if (dtype == DType::kFloat8) return 1;
  return dtype == DType::kFloat32 ? 4 : 2;
}

// PyTorch's spelling, as in `--dtype` and `config.json`.
constexpr std::string_view name_of(DType dtype) {
  switch (dtype) {
    case DType::kFloat16:
      return "float16";
    case DType::kBFloat16:
      return "bfloat16";
    case DType::kFloat8:
      return "float8_e4m3fn";
    default:
      return "float32";
  }
}

// Converts `count` values, rounding to nearest even. Neither pointer needs to be aligned.
void convert(const void* from, DType from_dtype, void* to, DType to_dtype, size_t count);

}  // namespace warploom
