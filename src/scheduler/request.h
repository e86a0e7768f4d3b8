// The one request type that every front end fills in, and the events that answer it.
#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "backend/sampling.h"
#include "scheduler/constraint.h"
#include "scheduler/loan.h"

namespace warploom {

inline constexpr int kMaxBannedTokens = 16384;  // In all of a request's banned sequences.
inline constexpr int kMaxCacheSaltBytes = 4096;

struct Request {
  std::vector<TokenId> prompt;
  std::optional<int> max_tokens;  // Absent: until the context is full. 0 only scores the prompt.
  SamplingParams sampling;        // The front end draws a seed if the user gave none.
  std::vector<LogitBias> logit_bias;
  bool prompt_logprobs = false;  // With sampling.top_logprobs alternatives each.
  bool ignore_eos = false;       // Of the model's end tokens; stop_tokens still stop.
  std::vector<TokenId> stop_tokens;
  std::vector<std::string> stop_strings;  // Matched where the reply becomes text.

  // Under a constraint the model's end tokens always stop, whatever ignore_eos says.
  std::shared_ptr<const TokenConstraint> constraint;
  // So many tokens come before any that stops, unless the constraint is complete sooner.
  int min_tokens = 0;
  std::vector<TokenId> allowed_tokens;  // Empty allows all.
  // No run of generated tokens equals one of these. A word needs two: with and without a space.
  std::vector<std::vector<TokenId>> banned_sequences;

  std::string cache_salt;  // Any bytes. Requests share cached prefixes only if theirs are equal.
  int64_t priority = 0;    // Lower starts first. It never displaces a request that has started.

  std::string adapter;                // The name of a loaded LoRA adapter, or empty.
  AdapterId adapter_id = kNoAdapter;  // The engine sets it.

  Borrower borrower;  // Optional, in an engine that hands pages over.
};

enum class FinishReason { kStop, kLength, kCancelled, kError };

struct ScoredToken {
  TokenId token = 0;
  float logprob = 0;              // Only if the request asked for logprobs.
  std::vector<TokenLogprob> top;  // The rank of top[i] is i + 1.
  int rank = 0;                   // With `logprob`: 1 for the model's likeliest token.
};

// News of one request. Its last event, and only that, has `finish`.
struct Event {
  // With prompt_logprobs: the prompt's tokens from the second on, in order, over one or more
  // events, and all of them no later than the first generated token.
  std::vector<ScoredToken> prompt;
  // With FinishReason::kStop, the last is the stop token. Only a constraint that completes in a
  // model without end tokens stops with none.
  std::vector<ScoredToken> generated;
  int cached_tokens = 0;  // Of the prompt, found in the prefix cache or taken from another engine.
  std::optional<FinishReason> finish;
  std::string error;  // With FinishReason::kError.
  // The error is this request's own, as when its constraint allows no token. The engine goes on.
  bool request_at_fault = false;
  bool unavailable = false;    // It was refused for now, as by UnavailableError.
  std::string weight_version;  // The same in all events of a request. Empty if it never got any.
  // When its first step was planned. Absent if it ends while it is still queued.
  std::optional<std::chrono::steady_clock::time_point> scheduled;
};

}  // namespace warploom
