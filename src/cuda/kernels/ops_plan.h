// What AttentionPlan and StepQueue do on the host, for lengths that only the device knows.
//
// Work:   one block lists the items of decode and one those of prefill, longest first. The others
//         have a thread for each row.
// Order:  that of equally long items varies, but no bit depends on it.
// Hazard: a sequence is left out unless its rows exist, and its length holds them and fits its
//         pages. The pages' numbers are trusted.
#pragma once

#include "cuda/kernels/item_rule.h"
#include "cuda/kernels/ops.h"

namespace warploom::cuda {

inline constexpr int kListingBlocks = 2;

struct Sequences {
  int32_t count;
  int32_t rows;
  Numbers lengths;      // With the rows.
  const PageId* pages;  // [count, pages_stride]
  int32_t pages_stride;
  int32_t max_tokens;
  Numbers starts;  // [count + 1]: each one's first row. Without data, each has `rows_each`.
  int32_t rows_each = 1;
};

struct ItemList {
  ItemRule rule;
  // Of the sequences that it takes.
  int32_t fewest_rows;
  int32_t most_rows;
  int32_t max_parts;
  int32_t capacity;
  AttentionItem* items;
  AttentionItem* split;           // [capacity], as in DeviceStep.
  bool lists_whole_rows = false;  // In `split`, as general.h needs.
};

struct PlanParams {
  Sequences sequences;
  ItemList decode;
  ItemList prefill;
  DeviceRow* rows;
  DeviceStep* step;
};

}  // namespace warploom::cuda
