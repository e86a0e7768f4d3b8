// A Step as kernels read it. It is copied to the device before the step's first kernel, so any
// kernel may read it before waiting for the kernel ahead.
#pragma once

#include <cstdint>

#include "backend/step.h"
#include "cuda/kernels/low_rank.h"

namespace warploom::cuda {

inline constexpr PageId kNoPage = -1;

struct DeviceRow {
  TokenId token;
  int32_t slot;
  int32_t position;
  PageId page;  // That holds `position`. store_kv skips a row with kNoPage.
  // Set on the last of a sequence's several rows. See the hazard in attention.h.
  int32_t clears_tail;
};

// Consecutive rows of one sequence, to attend with every KV head.
struct AttentionItem {
  int32_t first_row;
  int32_t rows;
  int32_t first_position;
  int32_t first_page;  // Into DeviceStep::pages.
  int32_t segment;     // The first that this item covers, or kAllSegments.
  int32_t first_part;  // With a segment: where the row's segment 0 goes among the partial results.
  // Only latent attention takes several, and only from segment 0, as merges go from the left.
  int32_t segments = 1;

  constexpr int32_t part() const { return first_part + segment + segments - 1; }
};

inline constexpr int32_t kAllSegments = -1;

struct AttentionItems {
  const AttentionItem* items;
  int32_t count;
};

// A page that latent attention expands.
struct ContextPage {
  PageId page;
  int32_t tokens;  // In use.
};

// The rows of a prompt that lie in one page.
struct PromptChunk {
  int32_t sequence;
  int32_t first_row;
  int32_t rows;
};

// For recurrent layers.
struct RecurrentStep {
  const StepSequence* sequences;
  const StateUse* states;
  const PromptChunk* chunks;    // In the order of their rows.
  const int32_t* first_chunks;  // For each sequence.
  int32_t sequence_count;
  int32_t chunk_count;
};

struct DeviceStep {
  int32_t row_count;
  int32_t output_count;
  AttentionItems decode;
  AttentionItems prefill;
  const DeviceRow* rows;
  const PageId* pages;
  const StepOutput* outputs;
  const LogitBias* biases;
  const SlotReset* resets;
  const TokenId* history;
  SampleResult* results;  // In pinned host memory.

  // For latent attention.
  AttentionItems split;  // The first item of each row that `decode` has by segment.
  int32_t pooled;        // Items that follow those of `decode`, for whichever block is free.
  const ContextPage* context;
  int32_t context_rows;   // Its pages, times kPageTokens.
  int32_t generated_end;  // No row from here on is a generated one.

  // Every row, if any has an adapter.
  AdapterGroups adapted_rows;
  AdapterGroups adapted_outputs;

  RecurrentStep recurrent;
};

}  // namespace warploom::cuda
