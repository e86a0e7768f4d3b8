// One query, key or value head, spread over neighbouring lanes.
#pragma once

#include "cuda/kernels/attention.h"
#include "cuda/kernels/values.cuh"

namespace warploom::cuda {

// The angle is rounded to fp32 as transformers rounds it. Half turns reduce it exactly, and without
// the local memory that sincosf needs for large arguments.
__device__ inline float2 cos_sin(int position, float frequency) {
  const double half_turns = (static_cast<float>(position) * frequency) * 0.31830988618379067;
  float sin, cos;
  sincospif(static_cast<float>(half_turns - 2 * rint(half_turns / 2)), &sin, &cos);
  return {cos, sin};
}

// A lane holds the same columns of both halves of the head, so both members of its rotary pairs.
template <int kDim, int kLanes>
struct Head {
  static constexpr int kVectors = kDim / 8 / kLanes;

  Vector vectors[kVectors];

  __device__ static int col(int vector) { return 8 * (vector * kLanes + threadIdx.x % kLanes); }

  template <typename T>
  __device__ static Head load(const T* head) {
    Head loaded;
#pragma unroll
    for (int i = 0; i < kVectors; ++i) loaded.vectors[i] = Vector::load(head + col(i));
    return loaded;
  }

  template <typename T>
  __device__ void store(T* head) const {
#pragma unroll
    for (int i = 0; i < kVectors; ++i) vectors[i].store(head + col(i));
  }

  // Zeros if there are none.
  __device__ static Head angles_of(const HeadTransform& transform, int row) {
    if (transform.angles == nullptr) return {};
    return load(transform.angles + row * transform.angles_stride);
  }

  // The whole warp must call these two.

  __device__ float largest() const {
    float magnitude = 0;
#pragma unroll
    for (const Vector& vector : vectors) magnitude = fmaxf(magnitude, vector.largest());
    return reduce_lanes<kLanes>(magnitude, Max{});
  }

  __device__ Head transformed(const HeadTransform& transform, const Head& angles) const {
    Head head = *this;
    if (transform.norm_weight != nullptr) head.normalize(transform);
    if (transform.angles != nullptr) head.rotate(angles);
    return head;
  }

 private:
  __device__ void normalize(const HeadTransform& transform) {
    const Head weights = load(transform.norm_weight);
    float squares = 0;
#pragma unroll
    for (const Vector& vector : vectors) squares += vector.sum_of_squares();
    const float inverse = rsqrtf(reduce_lanes<kLanes>(squares, Sum{}) / kDim + transform.epsilon);
#pragma unroll
    for (int i = 0; i < 8 * kVectors; ++i) {
      vectors[i / 8].at[i % 8] *= inverse * weights.vectors[i / 8].at[i % 8];
    }
  }

  __device__ void rotate(const Head& angles) {
#pragma unroll
    for (int i = 0; i < 4 * kVectors; ++i) {
      const int lower = i / 8, upper = lower + kVectors / 2;
      const float cos = angles.vectors[lower].at[i % 8], sin = angles.vectors[upper].at[i % 8];
      const float low = vectors[lower].at[i % 8], high = vectors[upper].at[i % 8];
      vectors[lower].at[i % 8] = fmaf(low, cos, -high * sin);
      vectors[upper].at[i % 8] = fmaf(high, cos, low * sin);
    }
  }
};

// A query head over four lanes. Nothing waits for its loads until `operand`.
template <typename T, int kDim>
class Query {
 public:
  Query() = default;

  __device__ Query(const AttentionParams& p, int row, int head)
      : angles_(Head::angles_of(p.queries, row)) {
    const T* values = static_cast<const T*>(p.qkv) + int64_t{row} * p.qkv_stride + head * kDim;
#pragma unroll
    for (int i = 0; i < Head::kVectors; ++i) {
      bits_[i] = *reinterpret_cast<const uint4*>(values + Head::col(i));
    }
  }

  // Sets pair(i) to the lane's pair of the cache's chunk i. The whole warp must call it.
  template <typename Operand, typename Pair>
  __device__ void operand(const AttentionParams& p, Pair pair) const {
    Head head;
#pragma unroll
    for (int i = 0; i < Head::kVectors; ++i) head.vectors[i] = Vector::unpacked<T>(bits_[i]);
    head = head.transformed(p.queries, angles_);
#pragma unroll
    for (int i = 0; i < kDim / 8; ++i) {
      const float* values = head.vectors[i / 4].at + i % 4 * 2;
      pair(i) = pack<Operand>(values[0], values[1]);
    }
  }

 private:
  using Head = cuda::Head<kDim, 4>;

  Head angles_;
  uint4 bits_[Head::kVectors];
};

}  // namespace warploom::cuda
