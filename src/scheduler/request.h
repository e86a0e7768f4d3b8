// The one request type that every front end fills in, and the events that answer it.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "backend/sampling.h"

namespace warploom {

using RequestId = uint64_t;

struct Request {
  std::vector<TokenId> prompt;
  std::optional<int> max_tokens;  // Absent: until the context is full. 0 only scores the prompt.
  SamplingParams sampling;        // The front end draws a seed if the user gave none.
  std::vector<LogitBias> logit_bias;
  bool prompt_logprobs = false;  // With sampling.top_logprobs alternatives each.
  bool ignore_eos = false;       // Of the model's end tokens; stop_tokens still stop.
  std::vector<TokenId> stop_tokens;
  std::vector<std::string> stop_strings;  // Matched where the reply becomes text.
};

enum class FinishReason { kStop, kLength, kCancelled, kError };

struct ScoredToken {
  TokenId token = 0;
  float logprob = 0;  // Only if the request asked for logprobs.
  std::vector<TokenLogprob> top;
};

// News of one request. Its last event, and only that, has `finish`.
struct Event {
  // With prompt_logprobs: the prompt's tokens from the second on, in order, over one or more
  // events, and all of them no later than the first generated token.
  std::vector<ScoredToken> prompt;
  std::vector<ScoredToken> generated;  // With FinishReason::kStop, the last is the stop token.
  int cached_tokens = 0;               // Of the prompt, found in the prefix cache.
  std::optional<FinishReason> finish;
  std::string error;  // With FinishReason::kError.
};

}  // namespace warploom
