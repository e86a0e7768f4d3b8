#pragma once

#include <algorithm>
#include <span>
#include <string>
#include <vector>

#include "backend/step.h"
#include "base/math.h"
#include "scheduler/backoff.h"
#include "scheduler/ngram_drafter.h"
#include "scheduler/request.h"
#include "scheduler/token_filter.h"

namespace warploom {

constexpr int pages_for(int tokens) { return ceil_div(tokens, kPageTokens); }

// The state after a sequence's first `pages`.
struct PageEndState {
  StateId state = kNoState;
  int pages = 0;
};

// See states.cpp. The sequence has a reference to each.
struct SequenceStates {
  StateId own = kNoState;
  StateId from = kNoState;  // The snapshot that it starts from, until it has rows.
  PageEndState untied;      // A snapshot whose page is not published yet.
  PageEndState moving;      // One that it has yet to lend, or that is on its way here.
  int fork_pages = 0;
  int latest_pages = 0;  // Of the snapshot that its next replaces. It outlasts a preemption.
};

// A request inside the scheduler. The row at position p reads token p and predicts token p + 1.
struct Sequence {
  static constexpr int kNoSlot = -1;
  enum class Arrival : uint8_t { kNone, kPending, kDone };  // Of pages that it takes.

  // Throws Error unless the prompt, and a token after it if one is wanted, fits `context_tokens`.
  Sequence(RequestId request_id, Request request, int context_tokens,
           std::span<const TokenId> end_tokens, int vocabulary);

  int known_tokens() const { return static_cast<int>(tokens.size()); }
  // The last token generated is never read, so it has no row.
  int total_rows() const { return prompt_tokens + std::max(max_tokens - 1, 0); }
  // Its last token's row has to be computed, for the logits.
  int reusable_prompt_pages() const { return (prompt_tokens - 1) / kPageTokens; }
  // Rows that want logits cannot come from the cache: the last, and those still to be scored.
  int reusable_rows() const { return score_from < score_end ? score_from : known_tokens() - 1; }
  bool stops_at(TokenId token) const { return std::ranges::binary_search(stop_tokens, token); }

  RequestId id;
  std::vector<TokenId> tokens;  // The prompt, then what retired steps have generated.
  int prompt_tokens;
  int max_tokens;
  bool has_fixed_length = false;  // It asked for max_tokens, and no token can end it sooner.
  SamplingParams sampling;
  std::vector<LogitBias> logit_bias;
  std::vector<TokenId> stop_tokens;  // Sorted.
  std::string cache_salt;
  AdapterId adapter;
  int64_t priority;
  TokenFilter filter;

  NgramDrafter ngrams;
  Backoff backoff;
  // What a model expects after the first `guessed_after` tokens.
  std::vector<TokenId> guesses;
  int guessed_after = 0;
  int followed_rows = 0;        // That a draft model has computed.
  std::vector<TokenId> drafts;  // In flight.
  int checked_drafts = 0;       // How many of them have their right masks.

  Borrower borrower;   // Until the last news of its loan.
  int lent_pages = 0;  // Where that loan has got to.
  Arrival arrival = Arrival::kNone;

  // The rows whose prompt logprobs no step was planned for yet. Results in flight are kept across a
  // preemption, so `score_from` only rises.
  int score_from = 0;
  int score_end;
  int steps_in_flight = 0;
  int cached_tokens = 0;  // At its first admission.
  bool was_preempted = false;

  // What it holds from admission until it finishes or is preempted.
  int slot = kNoSlot;
  std::vector<PageId> pages;
  SequenceStates states;
  int published_pages = 0;
  int planned_rows = 0;   // Cached, or in a planned step. Every planned step does run.
  bool decoding = false;  // A sample is planned, so the slot has its last token and its counts.
};

}  // namespace warploom
