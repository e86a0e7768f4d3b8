#include "engine/validation.h"

#include <algorithm>
#include <cmath>
#include <span>
#include <string>
#include <vector>

#include "base/error.h"
#include "scheduler/token_filter.h"

namespace warploom {
namespace {

constexpr float kLeastTemperature = 1e-5F;
constexpr float kMaxPenalty = 2;
constexpr float kMaxBias = 100;

// Conditions are written so that NaN fails them.
template <typename Value>
void require(bool holds, const std::string& field, Value value, const std::string& allowed) {
  if (!holds) throw FieldError(field, "{} is {}; it must be {}", field, value, allowed);
}

template <typename Value>
void require_between(const std::string& field, Value value, Value least, Value most) {
  if (value >= least && value <= most) return;
  throw FieldError(field, "{} is {}; it must be from {} to {}", field, value, least, most);
}

void check_token(const char* field, TokenId token, int vocabulary) {
  if (token >= 0 && token < vocabulary) return;
  throw FieldError(field, "{} holds the token id {}; this model's ids are from 0 to {}", field,
                   token, vocabulary - 1);
}

void check_length(const Request& request, int context_tokens) {
  if (request.prompt.empty()) throw FieldError("prompt", "prompt is empty; give at least a token");
  const int wanted = request.max_tokens.value_or(1);
  require(wanted >= 0, "max_tokens", wanted, "at least 0");

  const int64_t room = context_tokens - std::ssize(request.prompt);
  if (room < std::min(wanted, 1)) {
    throw FieldError("prompt",
                     "prompt has {} tokens, but the maximum context length is {} tokens, reply "
                     "included; shorten the prompt",
                     request.prompt.size(), context_tokens);
  }
  if (room < wanted) {
    throw FieldError("max_tokens",
                     "max_tokens is {} and the prompt has {} tokens, but the maximum context "
                     "length is {} tokens; lower max_tokens to {} or shorten the prompt",
                     wanted, request.prompt.size(), context_tokens, room);
  }
}

void check_sampling(SamplingParams& params, int vocabulary) {
  require(std::isfinite(params.temperature) && params.temperature >= 0, "temperature",
          params.temperature, "a finite number, at least 0");
  require(params.top_k >= -1, "top_k", params.top_k, "positive, or 0 or -1 to keep all tokens");
  require(params.top_p > 0 && params.top_p <= 1, "top_p", params.top_p, "above 0 and at most 1");
  require_between("min_p", params.min_p, 0.0F, 1.0F);
  require(std::isfinite(params.repetition_penalty) && params.repetition_penalty > 0,
          "repetition_penalty", params.repetition_penalty, "a finite number above 0");
  require_between("presence_penalty", params.presence_penalty, -kMaxPenalty, kMaxPenalty);
  require_between("frequency_penalty", params.frequency_penalty, -kMaxPenalty, kMaxPenalty);
  if (params.top_logprobs != kNoLogprobs) {
    require_between("top_logprobs", params.top_logprobs, 0, std::min(kMaxTopLogprobs, vocabulary));
  }

  if (params.temperature > 0) params.temperature = std::max(params.temperature, kLeastTemperature);
  if (params.top_k < 0 || params.top_k >= vocabulary) params.top_k = 0;
}

void check_biases(std::span<LogitBias> biases, int vocabulary) {
  if (biases.size() > kMaxLogitBiases) {
    throw FieldError("logit_bias", "logit_bias has {} entries; give at most {}", biases.size(),
                     kMaxLogitBiases);
  }
  for (const auto& [token, bias] : biases) {
    check_token("logit_bias", token, vocabulary);
    if (std::abs(bias) <= kMaxBias) continue;
    throw FieldError("logit_bias", "logit_bias is {} for token {}; it must be from {} to {}", bias,
                     token, -kMaxBias, kMaxBias);
  }
  std::ranges::sort(biases, {}, &LogitBias::token);
  const auto twice = std::ranges::adjacent_find(biases, {}, &LogitBias::token);
  if (twice != biases.end()) {
    throw FieldError("logit_bias", "logit_bias names token {} twice; name it once", twice->token);
  }
}

void check_filters(Request& request, int vocabulary, int context_tokens) {
  const int room = context_tokens - static_cast<int>(request.prompt.size());
  require_between("min_tokens", request.min_tokens, 0, request.max_tokens.value_or(room));
  for (const TokenId token : request.allowed_tokens)
    check_token("allowed_token_ids", token, vocabulary);

  std::erase_if(request.banned_sequences, [](const auto& banned) { return banned.empty(); });
  size_t banned_tokens = 0;
  for (const std::vector<TokenId>& banned : request.banned_sequences) {
    for (const TokenId token : banned) check_token("bad_words", token, vocabulary);
    banned_tokens += banned.size();
  }
  if (banned_tokens > kMaxBannedTokens) {
    throw FieldError("bad_words", "bad_words comes to {} tokens; give at most {}", banned_tokens,
                     kMaxBannedTokens);
  }
}

}  // namespace

void validate(Request& request, int vocabulary, int context_tokens) {
  check_length(request, context_tokens);
  for (const TokenId token : request.prompt) check_token("prompt", token, vocabulary);
  for (const TokenId token : request.stop_tokens) check_token("stop_token_ids", token, vocabulary);
  check_sampling(request.sampling, vocabulary);
  check_biases(request.logit_bias, vocabulary);
  check_filters(request, vocabulary, context_tokens);
  if (request.cache_salt.size() > kMaxCacheSaltBytes) {
    throw FieldError("cache_salt", "cache_salt has {} bytes; shorten it to {}",
                     request.cache_salt.size(), kMaxCacheSaltBytes);
  }
}

void check_first_token(Request request, std::span<const TokenId> end_tokens, int vocabulary) {
  const char* field = nullptr;  // A grammar that cannot begin by itself does not compile.
  if (request.min_tokens > 0) field = "min_tokens";
  if (!request.banned_sequences.empty()) field = "bad_words";
  if (!request.allowed_tokens.empty()) field = "allowed_token_ids";
  if (field == nullptr || request.max_tokens == 0) return;

  const std::vector<TokenId> stop_tokens = stop_tokens_of(request, end_tokens);
  TokenFilter filter(request, end_tokens, vocabulary);
  std::vector<MaskWord> mask(mask_words(vocabulary));
  filter.fill({}, stop_tokens, mask);
  if (const auto& ending = filter.ending(); ending && ending->reason == FinishReason::kError) {
    throw FieldError(field, "{}; change {}", ending->error, field);
  }
}

}  // namespace warploom
