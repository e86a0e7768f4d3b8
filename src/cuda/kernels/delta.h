// The gated delta rule of backend/delta_rule.h. All of its kernels take DeltaParams.
//
// Forms:  a prompt's rows take the chunked form, a page at a time: delta_prepare, delta_scan and
//         delta_finish. delta_recur follows with all other rows. It also takes a chunk of one row,
//         so a step of single rows needs no other kernel. Only a prompt's length makes such a
//         chunk, and no other prompt shares its page.
// State:  a key head's part is its value heads' matrices, then their windows. A matrix is S^T in
//         FP32, in the order of mma's accumulators. A window has the last inputs of q, k and v in
//         16 bits, as they came. Each value head has its own copy of q's and k's, so no two blocks
//         of delta_recur share a byte.
// Graphs: counts come from device memory, and any grid covers them.
// Floor:  for decode, twice the states' bytes / memory bandwidth; measured by `kernel_bench delta`.
#pragma once

#include <cstddef>
#include <cstdint>

#include "backend/delta_rule.h"
#include "cuda/kernels/device_step.h"

namespace warploom::cuda {

inline constexpr int kDeltaDim = 128;  // Of keys and of values.
inline constexpr int kDeltaTaps = 4;
inline constexpr int kMaxDeltaGroup = 4;

inline constexpr int kDeltaMatrixBytes = sizeof(float) * kDeltaDim * kDeltaDim;
inline constexpr int kDeltaWindowBytes = sizeof(uint16_t) * (kDeltaTaps - 1) * 3 * kDeltaDim;
static_assert(size_t{kMaxDeltaGroup} * (kDeltaMatrixBytes + kDeltaWindowBytes) <=
              DeltaShape{1, kMaxDeltaGroup, kDeltaDim, kDeltaDim, kDeltaTaps}.head_bytes());

// What delta_prepare leaves of one row for delta_scan, in FP16 whatever the model's dtype. G is the
// sum of the chunk's log decays through a row; i is this row, and j any of its chunk. An odd number
// of 16 bytes puts eight neighbouring records on different banks.
inline constexpr int kDeltaRecordBytes = 528;

struct alignas(16) DeltaKeyRecord {
  uint16_t q[kDeltaDim];  // Both of length 1.
  uint16_t k[kDeltaDim];
  uint16_t unused[8];
};

struct alignas(16) DeltaValueRecord {
  uint16_t solution[kPageTokens];  // How much of row j's error is in this row's update.
  uint16_t scores[kPageTokens];    // (q_i . k_j) exp(G_i - G_j), and 0 for j > i.
  uint16_t v[kDeltaDim];           // Times kDeltaValueScale.
  float decay_before;              // exp(G_i)
  float decay_after;               // exp(G_last - G_i)
};

static_assert(sizeof(DeltaKeyRecord) == kDeltaRecordBytes);
static_assert(sizeof(DeltaValueRecord) == kDeltaRecordBytes);

// The chunked form holds values, states and results times this, which gives them room in FP16 up to
// 524,032. Beyond that they saturate.
inline constexpr float kDeltaValueScale = 0.125F;

struct DeltaParams {
  const DeviceStep* step;
  DeltaShape shape;
  DeltaRule layer;
  const uint16_t* inputs;
  const uint16_t* gates;
  uint16_t* out;  // From delta_scan to delta_finish, it has S^T q in FP16.
  int32_t input_stride;
  int32_t gate_stride;
  int32_t out_stride;
  int32_t record_rows;
  DeltaKeyRecord* key_records;      // [key_heads, record_rows]
  DeltaValueRecord* value_records;  // [value_heads, record_rows]
  std::byte* states;                // This layer's part of state 0.
  size_t state_stride;
};

inline constexpr int kDeltaThreads = 256;  // But for delta_scan.
inline constexpr int kDeltaResidentBlocks = 2;
inline constexpr int kDeltaFinishResidentBlocks = 4;

struct DeltaPrepareShared {
  union {  // Both would be too much for Turing.
    DeltaKeyRecord rows[kPageTokens];
    float products[2][kPageTokens][kPageTokens + 8];  // q_i . k_j and k_i . k_j, for j <= i.
  };
  float log2_decays[kMaxDeltaGroup][kPageTokens];
  float log2_sums[kMaxDeltaGroup][kPageTokens];
  float rates[kMaxDeltaGroup][kPageTokens];
};

inline constexpr int kDeltaScanThreads = 128;
inline constexpr int kDeltaScanBlocks = 2;  // For each value head.
inline constexpr int kDeltaScanStages = 3;

struct DeltaScanShared {
  struct Stage {
    DeltaKeyRecord keys[kPageTokens];
    DeltaValueRecord values[kPageTokens];
  };

  Stage stages[kDeltaScanStages];
  uint64_t full[kDeltaScanStages];
};

// The portable kernel's only stage, in which a block has only its own columns of v.
struct DeltaScanPortableShared {
  struct alignas(16) Record {
    uint16_t solution[kPageTokens];
    uint16_t scores[kPageTokens];
    uint16_t v[kDeltaDim / kDeltaScanBlocks];
    float decay_before;
    float decay_after;
  };

  DeltaKeyRecord keys[kPageTokens];
  Record values[kPageTokens];
};

}  // namespace warploom::cuda
