// The gated delta rule, a token at a time. A key head's state stays in the core's cache from row to
// row, so chunks would save no traffic here, and they take more operations.
#pragma once

#include "cpu/kernels/rows.h"

namespace warploom::cpu::WARPLOOM_ISA {

// Of `count` channels, which it also moves into `window`, whose rows are `window_stride` apart.
inline void convolve(const float* in, int count, const float* taps, int tap_stride, int earlier,
                     float* window, int window_stride, float* out) {
  for (int i = 0; i < count; i += kLanes) {
    const int left = count - i;
    Vec later = load(in + i, left);
    Vec sum = later * load(taps + earlier * tap_stride + i, left);
    for (int tap = earlier - 1; tap >= 0; --tap) {
      float* place = window + tap * window_stride + i;
      const Vec value = load(place, left);
      sum = fma(value, load(taps + tap * tap_stride + i, left), sum);
      store(place, later, left);
      later = value;
    }
    store(out + i, sum * sigmoid(sum), left);
  }
}

inline void set_length(float* values, int count, float length) {
  Vec squares{};
  for (int i = 0; i < count; i += kLanes) {
    const Vec value = load(values + i, count - i);
    squares = fma(value, value, squares);
  }
  copy_scaled(values, length / __builtin_sqrtf(sum_lanes(squares) + kUnitEpsilon), count, values);
}

struct DeltaToken {
  const float* q;
  const float* k;
  float decay;
  float rate;
};

// Of kVectors vectors of S's columns. If there is one, it may have only `count` of them.
template <int kVectors>
void update_columns(const DeltaShape& shape, const DeltaToken& token, const float* v, int count,
                    float* matrix, float* out) {
  const int left = kVectors == 1 ? count : kLanes;
  const auto at = [&](ptrdiff_t row, ptrdiff_t j) {
    return matrix + row * shape.value_dim + j * kLanes;
  };
  Vec deltas[kVectors] = {};
  for (int i = 0; i < shape.key_dim; ++i) {
    for (int j = 0; j < kVectors; ++j) {
      deltas[j] = fma(load(at(i, j), left), splat(token.k[i]), deltas[j]);
    }
  }
  for (ptrdiff_t j = 0; j < kVectors; ++j) {
    deltas[j] = (load(v + j * kLanes, left) - deltas[j] * token.decay) * token.rate;
  }
  Vec sums[kVectors] = {};
  for (int i = 0; i < shape.key_dim; ++i) {
    const Vec k = splat(token.k[i]);
    const Vec q = splat(token.q[i]);
    for (int j = 0; j < kVectors; ++j) {
      const Vec value = fma(deltas[j], k, load(at(i, j), left) * token.decay);
      store(at(i, j), value, left);
      sums[j] = fma(value, q, sums[j]);
    }
  }
  for (ptrdiff_t j = 0; j < kVectors; ++j) store(out + j * kLanes, sums[j], left);
}

inline void delta_step(const DeltaCall& call, int row, int key_head, float* state, float* scratch) {
  constexpr int kVectors = 4;
  constexpr float kLinearFrom = 20;  // Where softplus is its argument.
  const auto& [layer, shape, inputs, gates, out] = call;
  const DeltaShape::Columns cols = shape.columns_of(key_head);
  const float* in = row_of<float>(inputs, row);
  const int dim = shape.value_dim;
  float* q = scratch;
  float* k = q + shape.key_dim;
  float* v = k + shape.key_dim;
  float* result = v + shape.group_width();
  const auto take = [&](int col, int count, const float* taps, float* to) {
    convolve(in + col, count, taps + key_head * count, shape.key_heads * count, shape.taps - 1,
             state + shape.matrix_floats() + (to - scratch), shape.head_channels(), to);
  };
  take(cols.q, shape.key_dim, layer.query_taps, q);
  take(cols.k, shape.key_dim, layer.key_taps, k);
  take(cols.v, shape.group_width(), layer.value_taps, v);
  set_length(q, shape.key_dim, 1 / __builtin_sqrtf(static_cast<float>(shape.key_dim)));
  set_length(k, shape.key_dim, 1);

  for (int member = 0; member < shape.group(); ++member, v += dim, state += shape.key_dim * dim) {
    const int head = key_head * shape.group() + member;
    const float a = row_of<float>(gates, row)[cols.a + member] + layer.biases[head];
    const float step = a > kLinearFrom ? a : __builtin_log1pf(__builtin_expf(a));
    const DeltaToken token{q, k, __builtin_expf(-__builtin_expf(layer.log_rates[head]) * step),
                           sigmoid(splat(row_of<float>(gates, row)[cols.b + member]))[0]};
    int i = 0;
    for (; i + kVectors * kLanes <= dim; i += kVectors * kLanes) {
      update_columns<kVectors>(shape, token, v + i, dim - i, state + i, result + i);
    }
    for (; i < dim; i += kLanes) {
      update_columns<1>(shape, token, v + i, dim - i, state + i, result + i);
    }
    normalize({Norm::Kind::kRms, layer.epsilon, layer.norm_weight}, result, dim, result);
    write_row(out, row, [&](auto* to) {
      for (int col = 0; col < dim; col += kLanes) {
        const Vec z = load(in + cols.z + member * dim + col, dim - col);
        store(to + head * dim + col, load(result + col, dim - col) * z * sigmoid(z), dim - col);
      }
    });
  }
}

}  // namespace warploom::cpu::WARPLOOM_ISA
