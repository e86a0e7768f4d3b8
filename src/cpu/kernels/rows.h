// Kernels that work along one row: norms and the sampler's passes over the vocabulary.
#pragma once

#include "cpu/kernels.h"
#include "cpu/kernels/simd.h"

namespace warploom::cpu::WARPLOOM_ISA {

template <typename T>
T* row_of(const Matrix& matrix, int row) {
  return static_cast<T*>(matrix.data) + static_cast<ptrdiff_t>(row) * matrix.stride;
}

// Calls write(pointer to the row), in the matrix's own type.
template <typename Write>
void write_row(const Matrix& matrix, int row, const Write& write) {
  if (matrix.dtype == DType::kBFloat16) return write(row_of<BFloat16>(matrix, row));
  write(row_of<float>(matrix, row));
}

// `out` may be `in`.
template <typename Out>
void normalize(const Norm& norm, const float* in, int count, Out* out) {
  float mean = 0;
  if (norm.kind == Norm::Kind::kLayer) {
    Vec sum{};
    for (int i = 0; i < count; i += kLanes) sum += load(in + i, count - i);
    mean = sum_lanes(sum) / static_cast<float>(count);
  }
  Vec squares{};
  for (int i = 0; i < count; i += kLanes) {
    const Vec centred = load(in + i, count - i, mean) - mean;
    squares = fma(centred, centred, squares);
  }
  const float variance = sum_lanes(squares) / static_cast<float>(count);
  const float scale = 1 / __builtin_sqrtf(variance + norm.epsilon);
  for (int i = 0; i < count; i += kLanes) {
    const int left = count - i;
    Vec value = (load(in + i, left) - mean) * scale * load(norm.weight + i, left);
    if (norm.bias != nullptr) value += load(norm.bias + i, left);
    store(out + i, value, left);
  }
}

template <typename Out>
void copy_scaled(const float* in, float scale, int count, Out* out) {
  for (int i = 0; i < count; i += kLanes)
    store(out + i, load(in + i, count - i) * scale, count - i);
}

inline void add_scaled(const float* in, float scale, int count, float* out) {
  for (int i = 0; i < count; i += kLanes) {
    const int left = count - i;
    store(out + i, fma(load(in + i, left), splat(scale), load(out + i, left)), left);
  }
}

inline void normalize_row(const Norm& norm, const float* in, const Matrix& out, int out_row) {
  write_row(out, out_row, [&](auto* to) {
    if (norm.weight == nullptr) return copy_scaled(in, 1, out.cols, to);
    normalize(norm, in, out.cols, to);
  });
}

inline Vec sigmoid(Vec x) { return 1.0F / (1.0F + exp(-x)); }

inline void multiply_row(const float* in, Factors kind, const float* factors, const Matrix& out,
                         int out_row) {
  write_row(out, out_row, [&](auto* to) {
    if (kind == Factors::kSigmoidOfFirst) {
      return copy_scaled(in, sigmoid(splat(*factors))[0], out.cols, to);
    }
    for (int i = 0; i < out.cols; i += kLanes) {
      const int left = out.cols - i;
      store(to + i, load(in + i, left) * load(factors + i, left), left);
    }
  });
}

inline void cap_values(float cap, float* values, int count) {
  for (int i = 0; i < count; i += kLanes) {
    const Vec half_tanh = sigmoid(load(values + i, count - i) * (2 / cap)) - 0.5F;
    store(values + i, half_tanh * (2 * cap), count - i);
  }
}

inline float clean_logits(float* logits, int count) {
  Vec largest = splat(-kInfinity);
  for (int i = 0; i < count; i += kLanes) {
    const Vec raw = load(logits + i, count - i, -kInfinity);
    const Vec clean = min(max(raw, splat(-kInfinity)), splat(kLargest));
    store(logits + i, clean, count - i);
    largest = max(largest, clean);
  }
  return max_lane(largest);
}

inline double weigh_logits(const float* logits, int count, float largest, float temperature,
                           float min_logit, float min_weight, float* weights) {
  // Summed in blocks: one float chain near 1 would drop a long tail of small weights.
  constexpr int kBlock = 32 * kLanes;
  double total = 0;
  for (int block = 0; block < count; block += kBlock) {
    Vec sum{};
    for (int i = block; i < min(block + kBlock, count); i += kLanes) {
      const Vec logit = load(logits + i, count - i, -kInfinity);
      Vec weight = exp((logit - largest) / temperature);
      weight = logit >= min_logit ? weight : Vec{};
      weight = weight >= min_weight ? weight : Vec{};
      store(weights + i, weight, count - i);
      sum += weight;
    }
    total += sum_lanes(sum);
  }
  return total;
}

}  // namespace warploom::cpu::WARPLOOM_ISA
