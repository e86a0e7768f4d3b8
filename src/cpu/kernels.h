// What the back end asks of an instruction set: pieces of operations, each for one thread.
#pragma once

#include <cstddef>
#include <string_view>

#include "backend/backend.h"

namespace warploom::cpu {

inline constexpr int kInt8Group = 4;
inline constexpr int kInt8Offset = 128;    // Added to INT8 weights: VNNI wants one side unsigned.
inline constexpr int kNibbleGroup = 8;     // The 4-bit codes that fill a lane.
inline constexpr int kInt4GroupBytes = 3;  // A scale and a zero.

// A panel holds the weights of two vectors of outputs, as [depth / group][2 * lanes][group], so a
// thread reads one sequential stream. When gated, one vector is the gate and the other its up
// projection. The bytes that pad the last panel and the depth are zero.
//
// In INT4, the low halves of a lane's bytes hold its first four codes. Before the codes of each of
// Int4Form's groups comes a header: [2 * lanes] of the scales' top 16 bits, then [2 * lanes] bytes
// of their next 4 bits above the zero. Those 20 bits hold every FP16 and BF16 exactly.
struct PackedLinear : Linear {
  std::byte* weights = nullptr;
  float* scales = nullptr;       // [panels][scale_blocks][2 * lanes], or null.
  uint8_t* exponents = nullptr;  // MXFP4: [panels][depth / kMxBlock][2 * lanes]
  float* bias = nullptr;         // [panels][2 * lanes], or null.
  int32_t* order = nullptr;      // Int4Source's, if it reorders.
  // Null, or for each row of the product null or a second bias. Only in a copy for one product.
  const float* const* row_biases = nullptr;
  int panels = 0;
  size_t panel_bytes = 0;
  int depth = 0;  // `inputs`, padded, or the places of INT4.
  int group = 0;
  int value_bits = 0;
  int scale_blocks = 0;  // 1 for Scaling::kRows.
  Activation activation = Activation::kNone;
  bool gated = false;
  bool adds = false;
};

// A Matrix with codes. Its writer fills `data` with floats, and `quantize_row` makes the codes, as
// [rows][stride]. FP8 codes are held in Kernels::input_dtype, ready to multiply. `scales` is
// [rows][stride / kInt8Block] of this, for the row's blocks in order. All have the same scale under
// Scaling::kRows.
struct InputBlock {
  float scale;
  int32_t correction;         // INT8: cancels kInt8Offset in a dot product with this block.
  int16_t negated_totals[2];  // Of each kInt4Unit of its codes, to cancel INT4's zeros.
};

struct Range {
  int begin;
  int end;
};

// One layer's part of the cache, in one step.
struct LayerPages {
  std::byte* cache;  // Its start in page 0.
  size_t page_bytes;
  const PageId* ids;  // Step::pages.
};

// One layer's attention in one step. Each page holds, for each layer and kv head, a block of keys
// as [kPageTokens / (2 * lanes)][head_dim / group][2 * lanes][group], then one of values as
// [kPageTokens / group][head_dim][group]. In FP8 their scales follow, as [2][kPageTokens].
struct AttentionCall {
  const Attention& layer;
  const Matrix& qkv;
  const Matrix* angles;
  const Matrix& out;
  int query_heads;
  int kv_heads;
  int head_dim;
  LayerPages pages;
};

// One layer's latent attention, for some rows of a step. Each page holds, for each layer,
// [kPageTokens / (2 * lanes)][rank + rotary][2 * lanes].
struct LatentCall {
  const LatentAttention& layer;
  const LatentShape& shape;
  const Matrix& queries;  // For their rotary parts.
  const Matrix& latents;
  const Matrix& angles;
  // Both are [heads * rows, rank], by head and then by row.
  const Matrix& absorbed;  // The plain queries, times their key projections.
  const Matrix& mixed;     // The result: weighted sums of latents.
  int heads;
  LayerPages pages;
  Range rows;
};

// A sequence's queries for one kv head are numbered by row, then by head within the group.
struct QueryBlock {
  const StepSequence* sequence;
  int kv_head;
  Range queries;
};

// One layer's delta rule in one step. A key head's state is [group][key_dim][value_dim], and then
// [taps - 1][head_channels] from the oldest.
struct DeltaCall {
  const DeltaRule& layer;
  const DeltaShape& shape;
  const Matrix& inputs;
  const Matrix& gates;
  const Matrix& out;
};

inline constexpr int kMaxPanelWidth = 32;   // 2 * lanes, for the widest vectors.
inline constexpr int kMaxLinearRows = 128;  // For one call of `linear`.
inline constexpr int kMaxQueries = 48;      // For one call of `attend`.
inline constexpr int kAttentionScratchRows = 2 * kMaxQueries + kPageTokens + 1;
inline constexpr int kSpareRows = 32;  // `linear` may read so many past its last, to no effect.

using LinearKernel = void (*)(const PackedLinear& weight, const Matrix& in, const Matrix& out,
                              Range rows, Range panels);

struct Kernels {
  int lanes;          // Floats in a vector.
  int group;          // Consecutive inputs that one instruction multiplies and sums.
  int depth_step;     // Of weights that are not INT8, `depth` is a multiple.
  DType input_dtype;  // Of Role::kLinearInput. All other activations are float32.

  LinearKernel linear;
  LinearKernel linear_float8;
  LinearKernel linear_int8;
  LinearKernel linear_int4;  // `in` has INT8 codes, by place.
  LinearKernel linear_mx;

  void (*quantize_row)(const Matrix& matrix, int row);
  // The same after filling the row with the columns of `in` that `order` names, or with 0 for -1.
  void (*reorder_row)(const Matrix& in, const int32_t* order, const Matrix& matrix, int row);
  // Writes `count` codes as a PackedLinear holds them, and returns their one scale.
  float (*quantize_weights)(Quantization quantization, const float* values, int count, void* codes);

  // Only copies if the norm has no weight.
  void (*normalize_row)(const Norm& norm, const float* in, const Matrix& out, int out_row);
  void (*add_scaled)(const float* in, float scale, int count, float* out);
  // As Backend's. The first has one factor, or one for each value.
  void (*multiply_row)(const float* in, Factors kind, const float* factors, const Matrix& out,
                       int out_row);
  void (*cap)(float cap, float* values, int count);

  // Normalizes and rotates one key, and stores it with its value.
  void (*store)(const AttentionCall& call, const StepSequence& sequence, int row, int kv_head);
  // `following` is the block that this thread is likely to attend to next.
  // scratch: [kAttentionScratchRows][head_dim, rounded up to kMaxPanelWidth]
  void (*attend)(const AttentionCall& call, const QueryBlock& block, const QueryBlock& following,
                 float* scratch);
  // The like for latents. All heads are one group.
  void (*store_latent)(const LatentCall& call, const StepSequence& sequence, int row);
  void (*attend_latent)(const LatentCall& call, const QueryBlock& block,
                        const QueryBlock& following, float* scratch);

  // Takes a key head's state through one row. scratch: [head_channels + value_dim]
  void (*delta_step)(const DeltaCall& call, int row, int key_head, float* state, float* scratch);

  // Turns NaN into minus infinity, and infinity into the largest float. Returns the largest logit.
  float (*clean_logits)(float* logits, int count);
  // weights = exp((logit - largest) / temperature), or 0 where the logit is below `min_logit` or
  // the weight below `min_weight`. Returns their sum.
  double (*weigh_logits)(const float* logits, int count, float largest, float temperature,
                         float min_logit, float min_weight, float* weights);
};

// Instructions that only linear layers use, and so are not worth compiling all kernels again.
struct Extensions {
  bool vnni = false;
  bool amx = false;
};

using MakeKernels = Kernels(const BackendOptions& options, Extensions extensions);

// Each is kernels/table.cpp, compiled for one instruction set. A build has its architecture's.
namespace plain {
MakeKernels make_kernels;
}
namespace avx2 {
MakeKernels make_kernels;
}
namespace avx512 {
MakeKernels make_kernels;
}
namespace avx512_bf16 {
MakeKernels make_kernels;
}
namespace neon {
MakeKernels make_kernels;
}
namespace neon_dot {
MakeKernels make_kernels;
}
namespace neon_bf16 {
MakeKernels make_kernels;
}

struct InstructionSet {
  std::string_view name;
  std::string_view title;
  bool available;
  MakeKernels* make_kernels;
  Extensions extensions;
};

InstructionSet choose_instruction_set();

}  // namespace warploom::cpu
