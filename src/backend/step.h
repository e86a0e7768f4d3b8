// One forward pass and its sampling, as arrays of plain values that refer to each other by index.
// Prefill and decode differ only in a sequence's row count.
#pragma once

#include <cstdint>
#include <vector>

#include "backend/sampling.h"
#include "base/dtype.h"

namespace warploom {

using PageId = int32_t;
using StateId = int32_t;    // Of one sequence's state in all recurrent layers.
using AdapterId = int32_t;  // Of a LoRA adapter. None is used twice.

inline constexpr AdapterId kNoAdapter = 0;
inline constexpr StateId kNoState = -1;

inline constexpr int kPageTokens = 64;

// Of one head's K or V in one page. In FP8, each token has an FP16 scale.
constexpr int cached_head_bytes(int head_dim, DType dtype) {
  const size_t scale_bytes = dtype == DType::kFloat8 ? size_of(DType::kFloat16) : 0;
  return static_cast<int>(size_of(dtype) * head_dim + scale_bytes) * kPageTokens;
}

// In Step::tokens: the token last sampled for the sequence's slot, which the host has not seen yet.
inline constexpr TokenId kTokenFromSlot = -1;
// In StepOutput::given.
inline constexpr TokenId kSampleToken = -1;
// In StepOutput::mask.
inline constexpr int32_t kNoMask = -1;

// Rows [first_row, first_row + rows) hold positions [first_position, first_position + rows).
struct StepSequence {
  int32_t slot;
  int32_t first_row;
  int32_t rows;
  int32_t first_position;
  // Position p lives in page Step::pages[first_page + p / kPageTokens]. Pages are listed from
  // position 0 through the last row's. Where no token was stored, a page may hold any bytes.
  int32_t first_page;
  int32_t prompt_rows;  // How many of the rows, from the first, were given and not generated.
};

// The states of one StepSequence. No other sequence of the step reads or writes one that it saves.
struct StateUse {
  struct Save {
    StateId state = kNoState;
    int32_t rows = 0;  // It is the state after so many: at least one.
  };

  StateId from = kNoState;  // Before its first row. None stands for zeros.
  Save kept;      // May be `from`. It has all of the prompt's rows, but perhaps no others.
  Save snapshot;  // If any: a third state, at the end of a page, and not after `kept`.
};

// A row that wants logits. It yields one SampleResult.
struct StepOutput {
  int32_t row;
  int32_t slot;
  int32_t position;  // Of the row.
  // kSampleToken: sample, keep the token in the slot, and count it there under penalties. Without
  // penalties a slot may have several such outputs in a step, and then keeps any one's token.
  // Otherwise report this token's logprobs and touch no slot.
  TokenId given;
  int32_t first_bias;  // Into Step::biases; no token twice.
  int32_t biases;
  SamplingParams params;
  int32_t mask = kNoMask;  // Which of the step's masks, for an output that samples.
};

// Replaces a slot's token counts before the step samples. Only sequences with penalties need one.
struct SlotReset {
  int32_t slot;
  int32_t first_token;  // Into Step::history: the prompt, then what was generated.
  int32_t prompt_tokens;
  int32_t generated_tokens;
};

struct Step {
  // In row order, without gaps. Empty only where a replica runs experts for the others.
  std::vector<StepSequence> sequences;
  std::vector<TokenId> tokens;  // One a row.
  std::vector<PageId> pages;
  std::vector<StepOutput> outputs;  // In row order. May be empty.
  std::vector<LogitBias> biases;
  std::vector<SlotReset> resets;
  std::vector<TokenId> history;
  std::vector<AdapterId> adapters;  // One for each sequence, or empty if none has any.
  std::vector<StateUse> states;     // One for each sequence, if any layer is recurrent.
  int32_t masks = 0;                // How many. They come later, as they depend on the step before.
  // Where replicas share experts: the most rows of any of their steps that run together.
  int32_t peer_rows = 0;
  bool drafts = false;  // It is for the model that drafts, whose cache has the same pages.
};

// What no step exceeds. Back ends size their buffers from it, once.
struct StepLimits {
  int32_t slots;  // Also bounds sequences, resets and masks.
  int32_t rows;
  int32_t outputs;          // At least `slots`.
  int32_t sequence_tokens;  // The longest sequence. Also bounds Step::history.
};

}  // namespace warploom
