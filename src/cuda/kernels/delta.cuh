// What both forms of the delta rule share. A warp takes one row of a head, four channels a lane.
#pragma once

#include "cuda/kernels/delta.h"
#include "cuda/kernels/values.cuh"

namespace warploom::cuda {

// The parts of a row of inputs: q, k, v and z.
inline constexpr int kQuery = 0;
inline constexpr int kKey = 1;
inline constexpr int kValue = 2;
inline constexpr int kGate = 3;

inline constexpr float kQueryScale = 0.08838834764831845F;  // 1 / sqrt(kDeltaDim)

// The sequence's first rows that take the chunked form.
__device__ inline int chunked_rows(const StepSequence& sequence) {
  return sequence.prompt_rows - (sequence.prompt_rows % kPageTokens == 1 ? 1 : 0);
}

template <typename T>
__device__ float4 unpack_four(uint2 bits) {
  const float2 low = unpack<T>(bits.x), high = unpack<T>(bits.y);
  return {low.x, low.y, high.x, high.y};
}

__device__ inline float4 scaled(float4 x, float factor) {
  return {x.x * factor, x.y * factor, x.z * factor, x.w * factor};
}

__device__ inline float sigmoid(float x) { return fast_inverse(1 + fast_exp2(-kLog2E * x)); }

__device__ inline float4 silu(float4 x) {
  return {x.x * sigmoid(x.x), x.y * sigmoid(x.y), x.z * sigmoid(x.z), x.w * sigmoid(x.w)};
}

__device__ inline float squares_of_row(float4 x) {
  return reduce_lanes<32>(fmaf(x.x, x.x, x.y * x.y) + fmaf(x.z, x.z, x.w * x.w), Sum{});
}

__device__ inline float4 with_unit_length(float4 x) {
  return scaled(x, rsqrtf(squares_of_row(x) + kUnitEpsilon));
}

// Step 5, from S^T q.
template <typename T>
__device__ uint2 gated_norm(float4 x, uint2 z, float4 weight, float epsilon) {
  x = scaled(x, rsqrtf(fmaf(squares_of_row(x), 1.0F / kDeltaDim, epsilon)));
  const float4 gate = silu(unpack_four<T>(z));
  return {pack<T>(x.x * weight.x * gate.x, x.y * weight.y * gate.y),
          pack<T>(x.z * weight.z * gate.z, x.w * weight.w * gate.w)};
}

// Where a value head's things are.
struct ValueHead {
  const DeltaParams& p;
  int index;
  int key_head;
  int member;

  __device__ ValueHead(const DeltaParams& params, int head)
      : p(params), index(head), key_head(head / p.shape.group()), member(head % p.shape.group()) {}

  // This lane's four channels. Rows are `input_stride / 4` apart.
  __device__ const uint2* input(int part, int row) const {
    const DeltaShape::Columns cols = p.shape.columns_of(key_head);
    const int col = part == kQuery ? cols.q
                    : part == kKey ? cols.k
                                   : (part == kValue ? cols.v : cols.z) + member * kDeltaDim;
    return reinterpret_cast<const uint2*>(p.inputs + int64_t{row} * p.input_stride + col) +
           lane_index();
  }

  __device__ uint16_t* out(int row) const {
    return p.out + int64_t{row} * p.out_stride + index * kDeltaDim;
  }

  __device__ std::byte* of_key_head(StateId state) const {
    return p.states + p.state_stride * state + p.shape.head_bytes() * key_head;
  }

  __device__ std::byte* matrix(StateId state) const {
    return of_key_head(state) + member * kDeltaMatrixBytes;
  }

  // This lane's oldest inputs. The later ones follow 32 apart.
  __device__ uint2* window(StateId state, int part) const {
    return reinterpret_cast<uint2*>(of_key_head(state) + p.shape.group() * kDeltaMatrixBytes +
                                    member * kDeltaWindowBytes) +
           part * (kDeltaTaps - 1) * 32 + lane_index();
  }
};

// A value head's decay and rate. It may be made before the wait for the kernel ahead.
struct Gates {
  float log_rate;
  float bias;

  __device__ explicit Gates(const ValueHead& head)
      : log_rate(head.p.layer.log_rates[head.index]), bias(head.p.layer.biases[head.index]) {}

  // The decay's logarithm to base 2, and sigmoid(b).
  template <typename T>
  __device__ float2 of_row(const ValueHead& head, int row) const {
    constexpr float kLinearFrom = 20;  // Where softplus is its argument.
    const DeltaShape::Columns cols = head.p.shape.columns_of(head.key_head);
    const uint16_t* gates = head.p.gates + int64_t{row} * head.p.gate_stride + head.member;
    const float a = unpack<T>(gates[cols.a]).x + bias;
    const float b = unpack<T>(gates[cols.b]).x;
    return {-kLog2E * expf(log_rate) * (a > kLinearFrom ? a : log1pf(expf(a))), sigmoid(b)};
  }
};

// One part's inputs from some row on, and the three before it, which it takes from a state at once.
struct InputRun {
  const uint2* first;
  int stride;
  uint2 third_last{}, second_last{}, last{};

  __device__ InputRun(const ValueHead& head, int part, int first_row, StateId state)
      : first(head.input(part, first_row)), stride(head.p.input_stride / 4) {
    if (state == kNoState) return;
    const uint2* window = head.window(state, part);
    third_last = window[0];
    second_last = window[32];
    last = window[64];
  }

  __device__ uint2 at(int row) const {
    uint2 bits = last;
    if (row == -2) bits = second_last;
    if (row == -3) bits = third_last;
    if (row >= 0) bits = first[int64_t{row} * stride];
    return bits;
  }

  __device__ void save(int rows, uint2* window) const {
    const uint2 a = at(rows - 3), b = at(rows - 2), c = at(rows - 1);
    window[0] = a;
    window[32] = b;
    window[64] = c;
  }
};

struct Taps {
  float4 at[kDeltaTaps];

  __device__ Taps(const ValueHead& head, int part) {
    const DeltaParams& p = head.p;
    const float* all = part == kQuery ? p.layer.query_taps
                       : part == kKey ? p.layer.key_taps
                                      : p.layer.value_taps;
    const int heads = part < kValue ? p.shape.key_heads : p.shape.value_heads;
    const int index = part < kValue ? head.key_head : head.index;
#pragma unroll
    for (int tap = 0; tap < kDeltaTaps; ++tap) {
      at[tap] = reinterpret_cast<const float4*>(all)[(tap * heads + index) * 32 + lane_index()];
    }
  }

  // Step 1, from kDeltaTaps inputs, the oldest first.
  template <typename T>
  __device__ float4 convolve(const uint2* inputs) const {
    float4 sum{};
#pragma unroll
    for (int tap = 0; tap < kDeltaTaps; ++tap) {
      const float4 x = unpack_four<T>(inputs[tap]);
      sum = {fmaf(x.x, at[tap].x, sum.x), fmaf(x.y, at[tap].y, sum.y), fmaf(x.z, at[tap].z, sum.z),
             fmaf(x.w, at[tap].w, sum.w)};
    }
    return silu(sum);
  }
};

// A warp's slice of S^T: the 16 values from 16 * slice, for all keys. In at[j], lane 4g + t has
// keys 8j + 2t and the next, first of value g and then of value g + 8.
struct StateSlice {
  static constexpr int kTiles = kDeltaDim / 8;

  float at[kTiles][4];

  __device__ static float4* place(const ValueHead& head, StateId state, int slice) {
    return reinterpret_cast<float4*>(head.matrix(state)) + slice * kTiles * 32 + lane_index();
  }

  __device__ void load(const ValueHead& head, StateId state, int slice) {
    const auto* from = reinterpret_cast<const int4*>(place(head, max(state, 0), slice));
#pragma unroll
    for (int j = 0; j < kTiles; ++j) {
      const int4 bits = state == kNoState ? int4{} : load_past_l1(from + 32 * j);
      at[j][0] = __int_as_float(bits.x);
      at[j][1] = __int_as_float(bits.y);
      at[j][2] = __int_as_float(bits.z);
      at[j][3] = __int_as_float(bits.w);
    }
  }

  __device__ void scale(float factor) {
#pragma unroll
    for (int i = 0; i < 4 * kTiles; ++i) at[i / 4][i % 4] *= factor;
  }

  __device__ void store(const ValueHead& head, StateId state, int slice, float factor = 1) const {
    float4* to = place(head, state, slice);
#pragma unroll
    for (int j = 0; j < kTiles; ++j) {
      const float4 values{at[j][0], at[j][1], at[j][2], at[j][3]};
      to[32 * j] = factor != 1 ? scaled(values, factor) : values;
    }
  }
};

}  // namespace warploom::cuda
