// What a recurrent layer computes: the gated delta rule. In place of keys and values, a sequence
// has one state of a fixed size.
//
// For each token, in FP32. Several value heads share a key head's q and k.
//   1. q, k, v = silu of each channel's last `taps` inputs, times its taps
//   2. q and k get length 1, as x / sqrt(|x|^2 + kUnitEpsilon); q is then divided by sqrt(key_dim)
//   3. S *= exp(-exp(log_rate) * softplus(a + bias))
//   4. S += k (sigmoid(b) * (v - S^T k))^T
//   5. out = norm(S^T q) * silu(z)
#pragma once

#include <cstddef>

namespace warploom {

inline constexpr float kUnitEpsilon = 1e-6F;

// The same in every recurrent layer. Zeros for a model without any.
struct DeltaShape {
  int key_heads = 0;
  int value_heads = 0;  // A multiple.
  int key_dim = 0;
  int value_dim = 0;
  int taps = 0;
  // A row of inputs is q, k, v and z, and one of gates is b and a: of all heads at once, or if this
  // is set, of one key head after another.
  bool by_key_heads = false;

  constexpr int group() const { return value_heads / key_heads; }
  constexpr int group_width() const { return group() * value_dim; }
  constexpr int head_channels() const { return 2 * key_dim + group_width(); }
  constexpr int inputs() const { return key_heads * (head_channels() + group_width()); }

  // Where each part begins for a key head.
  struct Columns {
    int q, k, v, z, b, a;
  };
  constexpr Columns columns_of(int head) const {
    const int width = group_width();
    if (by_key_heads) {
      const int q = head * (head_channels() + width);
      const int b = 2 * head * group();
      return {q, q + key_dim, q + 2 * key_dim, q + head_channels(), b, b + group()};
    }
    const int v = 2 * key_heads * key_dim + head * width;
    return {head * key_dim, (key_heads + head) * key_dim, v, v + key_heads * width,
            head * group(), value_heads + head * group()};
  }

  // A key head's part of one layer's state is floats: its value heads' S, and its channels' last
  // `taps - 1` inputs. Their order is the back end's.
  constexpr int matrix_floats() const { return key_dim * group_width(); }
  constexpr int head_floats() const { return matrix_floats() + (taps - 1) * head_channels(); }
  constexpr size_t head_bytes() const { return sizeof(float) * head_floats(); }

  bool operator==(const DeltaShape&) const = default;
};

// One layer. Its arrays are from pack_floats.
struct DeltaRule {
  int layer = 0;  // Among the recurrent ones.
  // Each is [taps, that part's channels of all heads]. The last tap is for the token itself.
  const float* query_taps = nullptr;
  const float* key_taps = nullptr;
  const float* value_taps = nullptr;
  const float* log_rates = nullptr;    // [value_heads]
  const float* biases = nullptr;       // [value_heads]
  const float* norm_weight = nullptr;  // [value_dim], for an RMS norm.
  float epsilon = 0;
};

}  // namespace warploom
