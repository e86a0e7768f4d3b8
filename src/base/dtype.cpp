#include "base/dtype.h"

#include <cstring>

#include "base/float8.h"
#include "base/half.h"

namespace warploom {
namespace {

template <typename From, typename To>
void convert_values(const std::byte* from, std::byte* to, size_t count) {
  for (size_t i = 0; i < count; ++i) {
    From value;
    std::memcpy(&value, from + i * sizeof(From), sizeof(From));
    const To converted = from_float<To>(to_float(value));
    std::memcpy(to + i * sizeof(To), &converted, sizeof(To));
  }
}

template <typename From>
void convert_from(const std::byte* from, std::byte* to, DType to_dtype, size_t count) {
  switch (to_dtype) {
    case DType::kFloat32:
      return convert_values<From, float>(from, to, count);
    case DType::kFloat16:
      return convert_values<From, Float16>(from, to, count);
    case DType::kBFloat16:
      return convert_values<From, BFloat16>(from, to, count);
    case DType::kFloat8:
      return convert_values<From, Float8>(from, to, count);
  }
}

}  // namespace

void convert(const void* from, DType from_dtype, void* to, DType to_dtype, size_t count) {
  if (count == 0) return;
  if (from_dtype == to_dtype) {
    std::memcpy(to, from, count * size_of(to_dtype));
    return;
  }
  const auto* source = static_cast<const std::byte*>(from);
  auto* target = static_cast<std::byte*>(to);
  switch (from_dtype) {
    case DType::kFloat32:
      return convert_from<float>(source, target, to_dtype, count);
    case DType::kFloat16:
      return convert_from<Float16>(source, target, to_dtype, count);
    case DType::kBFloat16:
      return convert_from<BFloat16>(source, target, to_dtype, count);
    case DType::kFloat8:
      return convert_from<Float8>(source, target, to_dtype, count);
  }
}

}  // namespace warploom
