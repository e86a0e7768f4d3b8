#include "layers/rope.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace warploom {
namespace {

constexpr double kTurn = 2 * std::numbers::pi;

// One pair of a head's elements.
struct Wave {
  int index;
  int width;
  double theta;
  float period;  // Positions per radian, before scaling.
  int context_tokens;
};

// PyTorch computes `scalar / tensor` as a reciprocal and a product.
float scalar_over(double scalar, float value) { return 1 / value * static_cast<float>(scalar); }

float frequency(const Wave& wave, NoScaling /*scaling*/) { return 1 / wave.period; }

float frequency(const Wave& wave, const LinearScaling& scaling) {
  return 1 / wave.period / static_cast<float>(scaling.factor);
}

float frequency(const Wave& wave, const Llama3Scaling& scaling) {
  const double original = scaling.original_positions;
  const auto factor = static_cast<float>(scaling.factor);
  const float plain = 1 / wave.period;
  const float wavelength = scalar_over(kTurn, plain);
  if (wavelength > static_cast<float>(original / scaling.low_freq_factor)) return plain / factor;
  if (wavelength < static_cast<float>(original / scaling.high_freq_factor)) return plain;
  const float kept =
      (scalar_over(original, wavelength) - static_cast<float>(scaling.low_freq_factor)) /
      static_cast<float>(scaling.high_freq_factor - scaling.low_freq_factor);
  return (1 - kept) * plain / factor + kept * plain;
}

float frequency(const Wave& wave, const YarnScaling& scaling) {
  const auto index_turning = [&](double turns) {
    return wave.width * std::log(scaling.original_positions / (turns * kTurn)) /
           (2 * std::log(wave.theta));
  };
  double low = index_turning(scaling.beta_fast);
  double high = index_turning(scaling.beta_slow);
  low = std::max(scaling.truncate ? std::floor(low) : low, 0.0);
  high = std::min(scaling.truncate ? std::ceil(high) : high, wave.width - 1.0);
  if (low == high) high += 0.001;

  const float ramp =
      (static_cast<float>(wave.index) - static_cast<float>(low)) / static_cast<float>(high - low);
  const float kept = 1 - std::clamp(ramp, 0.0F, 1.0F);
  const float slowed = 1 / (static_cast<float>(scaling.factor) * wave.period);
  return slowed * (1 - kept) + 1 / wave.period * kept;
}

float frequency(const Wave& wave, const LongScaling& scaling) {
  const bool is_long = wave.context_tokens > scaling.original_positions;
  const double factor = (is_long ? scaling.long_factors : scaling.short_factors)[wave.index];
  return 1 / (static_cast<float>(factor) * wave.period);
}

float frequency(const Wave& wave, const ProportionalScaling& scaling) {
  const bool turns = wave.index < static_cast<int>(scaling.share * wave.width) / 2;
  return turns ? frequency(wave, LinearScaling{scaling.factor}) : 0;
}

}  // namespace

std::vector<float> rope_frequencies(const RopeSpec& rope, int width, int context_tokens) {
  std::vector<float> frequencies(width / 2);
  for (int i = 0; i < width / 2; ++i) {
    const double base = static_cast<float>(rope.theta);
    const double exponent = static_cast<float>(2 * i) / static_cast<float>(width);
    const Wave wave{i, width, rope.theta, static_cast<float>(std::pow(base, exponent)),
                    context_tokens};
    frequencies[i] =
        std::visit([&](const auto& scaling) { return frequency(wave, scaling); }, rope.scaling);
  }
  return frequencies;
}

}  // namespace warploom
