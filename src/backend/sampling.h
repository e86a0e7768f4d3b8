// What sampling means, as data and arithmetic that host and device code share.
//
// For one row of logits:
//   1. Logprobs are the log-softmax of the logits as the model gave them, and ranks too
//      come from those.
//   2. Logit biases are added, then `penalize` applies. Tokens outside the mask, if there is one,
//      then drop out, and the rest sees only the others.
//   3. At temperature 0 the largest logit wins, and the lowest id among equals.
//   4. Otherwise, with weights w = exp((logit - largest) / temperature): min-p keeps w >= min_p;
//      top-k keeps the k largest; top-p keeps the fewest largest whose weight reaches top_p of
//      what the two before it kept. A cut keeps every token that ties with its last one.
//   5. The kept token with the largest (logit - largest) / temperature + Gumbel noise wins.
// A NaN logit counts as minus infinity, so the chosen id is always inside the vocabulary and
// the mask: if no finite logit is left, it is the lowest id there.
#pragma once

#include <cstdint>

#include "base/math.h"

namespace warploom {

using TokenId = int32_t;

inline constexpr int kMaxTopLogprobs = 20;
inline constexpr int kMaxLogitBiases = 1024;  // For one request.
inline constexpr int32_t kNoLogprobs = -1;

struct SamplingParams {
  uint64_t seed = 0;
  float temperature = 1;  // 0, or at least 1e-5.
  int32_t top_k = 0;      // 0 keeps all.
  float top_p = 1;
  float min_p = 0;
  float repetition_penalty = 1;        // Of prompt and generated tokens.
  float presence_penalty = 0;          // Of generated tokens.
  float frequency_penalty = 0;         // Of generated tokens.
  int32_t top_logprobs = kNoLogprobs;  // 0 reports only the chosen token's.

  constexpr bool has_penalties() const {
    return repetition_penalty != 1 || presence_penalty != 0 || frequency_penalty != 0;
  }
};

struct LogitBias {
  TokenId token;
  float bias;
};

struct TokenLogprob {
  TokenId token;
  float logprob;
};

struct SampleResult {
  TokenId token;
  float logprob;                      // Set unless top_logprobs is kNoLogprobs.
  int32_t rank;                       // Likewise. From 1, in the order of `top`.
  TokenLogprob top[kMaxTopLogprobs];  // The first top_logprobs, likeliest and then lowest id first.
};

// A mask has a bit for each token, set if it is allowed: token t is bit t % 32 of word t / 32.
using MaskWord = uint32_t;
inline constexpr int kMaskWordBits = 32;

constexpr int mask_words(int vocabulary) { return ceil_div(vocabulary, kMaskWordBits); }
constexpr MaskWord mask_bit(TokenId token) { return MaskWord{1} << (token % kMaskWordBits); }
constexpr bool allows(const MaskWord* mask, TokenId token) {
  return (mask[token / kMaskWordBits] & mask_bit(token)) != 0;
}
constexpr TokenId first_allowed(const MaskWord* mask, int vocabulary) {
  TokenId token = 0;
  while (token + 1 < vocabulary && !allows(mask, token)) ++token;
  return token;
}

// What a slot remembers about one token of the vocabulary: whether the prompt holds it, and in the
// low bits how often it was generated.
using TokenCount = uint16_t;
inline constexpr TokenCount kInPrompt = 0x8000;
inline constexpr TokenCount kMaxGenerated = 0x7fff;

constexpr TokenCount count_generated(TokenCount count) {
  return (count & kMaxGenerated) == kMaxGenerated ? count : static_cast<TokenCount>(count + 1);
}

constexpr float penalize(float logit, TokenCount count, const SamplingParams& params) {
  if (count == 0) return logit;
  logit = logit > 0 ? logit / params.repetition_penalty : logit * params.repetition_penalty;
  const int generated = count & kMaxGenerated;
  if (generated == 0) return logit;
  return logit - params.frequency_penalty * static_cast<float>(generated) - params.presence_penalty;
}

// `position` is that of the row whose logits are sampled.
constexpr uint64_t noise_key(uint64_t seed, int32_t position) {
  return mix_bits(mix_bits(seed) + static_cast<uint64_t>(position));
}

// Uniform in (0, 1). The Gumbel noise is -log(-log1p(-u)): winners have a small u, where floats are
// dense, so even a token of probability 1e-9 is drawn at its own rate.
constexpr float uniform_noise(uint64_t key, TokenId token) {
  const uint64_t bits = mix_bits(key + static_cast<uint64_t>(token));
  const float u = (static_cast<float>(bits >> 16) + 0.5F) * 0x1p-48F;
  return u < 1 ? u : 1 - 0x1p-24F;
}

}  // namespace warploom
