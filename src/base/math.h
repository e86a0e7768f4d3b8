#pragma once

#include <cstdint>

namespace warploom {

template <typename T>
constexpr T ceil_div(T value, T divisor) {
  return (value + divisor - 1) / divisor;
}

template <typename T>
constexpr T round_up(T value, T multiple) {
  return ceil_div(value, multiple) * multiple;
}

// SplitMix64's step and finalizer: a bijection whose outputs for consecutive inputs look
// independent. All our noise is this function of a counter, so none depends on an order of calls.
constexpr uint64_t mix_bits(uint64_t x) {
  x = (x + 1) * 0x9e3779b97f4a7c15ULL;
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9ULL;
  x = (x ^ (x >> 27)) * 0x94d049bb133111ebULL;
  return x ^ (x >> 31);
}

}  // namespace warploom
