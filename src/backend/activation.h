#pragma once

namespace warploom {

// kClampedSwiglu is only for gated experts. With g = min(gate, kSwigluLimit) and `up` clamped to
// that limit both ways, y = g * sigmoid(kSwigluSlope * g) * (up + 1).
enum class Activation { kNone, kSilu, kGeluTanh, kClampedSwiglu };

inline constexpr float kSwigluLimit = 7;
inline constexpr float kSwigluSlope = 1.702F;

}  // namespace warploom
