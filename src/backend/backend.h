// The seam between models and hardware.
//
// Every operation gives a row the same bits whatever else is in the step, and wherever the
// sequence was cut into steps.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "backend/cache_port.h"
#include "backend/cache_spec.h"
#include "backend/experts.h"
#include "backend/memory_tags.h"
#include "backend/parallel.h"
#include "backend/quantization.h"
#include "backend/sources.h"
#include "backend/step.h"
#include "base/dtype.h"
#include "base/error.h"

namespace warploom {

// A LinearSource in the layout of the back end that packed it, which extends and owns it.
struct Linear {
  int inputs = 0;
  int outputs = 0;  // After gating.
  Quantization quantization = Quantization::kNone;
  Scaling scaling = Scaling::kNone;
  Int4Form int4;  // With Quantization::kInt4.

  constexpr bool takes_codes() const {
    return quantization == Quantization::kFloat8 || quantization == Quantization::kInt8;
  }
};

// One layer of an adapter, which is read when it is wanted.
struct LinearChange {
  const Linear* linear = nullptr;
  std::function<LowRank()> read;
};

struct AdapterLimits {
  int slots = 0;  // The most adapters in one step. 0: none may be loaded.
  int rank = 0;   // Of any one projection.
};

// A matrix in 8 bits, laid out as its back end likes.
struct Codes {
  Quantization quantization = Quantization::kNone;
  Scaling scaling = Scaling::kNone;
  void* data = nullptr;
  float* scales = nullptr;
};

// Activations in device memory, a row for each token or output. The back end owns the memory.
struct Matrix {
  void* data = nullptr;
  DType dtype = DType::kFloat32;
  int rows = 0;  // Capacity; the step says how many are in use.
  int cols = 0;
  int stride = 0;  // Elements from one row to the next.
  Codes codes;     // If it has them, they are its content, and `data` is only the writer's scratch.

  // A view of a matrix without codes.
  Matrix columns(int first, int count) const {
    return {static_cast<std::byte*>(data) + size_of(dtype) * first, dtype, rows, count, stride};
  }
};

// What a matrix holds. The back end chooses its dtype from this.
enum class Role {
  kLinearInput,  // Written by normalize, attention, dispatch or linear; read by linear or dispatch.
  kHidden,       // The residual stream, q, k and v, or the experts' results.
  kFloat32,      // Logits, also the router's, and rotary angles.
};

// The operation that writes a Role::kLinearInput.
enum class Writer { kNorm, kDispatch, kAttention, kLinear };

// Only a norm and a dispatch have a token's whole row at hand.
constexpr Scaling input_scaling(const Linear& reader, Writer writer) {
  if (!reader.takes_codes()) return Scaling::kNone;
  const bool by_rows = reader.quantization == Quantization::kFloat8 &&
                       reader.scaling == Scaling::kRows &&
                       (writer == Writer::kNorm || writer == Writer::kDispatch);
  return by_rows ? Scaling::kRows : Scaling::kBlocks;
}

// Which rows of the step an operation covers. kRouted is a row for each choice of the last `route`,
// in an order that only the back end knows.
enum class Rows { kTokens, kOutputs, kRouted };

struct Norm {
  enum class Kind { kRms, kLayer };
  Kind kind = Kind::kRms;
  float epsilon = 0;
  const float* weight = nullptr;  // From pack_floats. Null means that there is no norm.
  const float* bias = nullptr;    // May be null.
};

// RoPE. `attention` turns as many of a head's first elements as there are angles, pairing each of
// their first half with its like in the second.
struct Rotary {
  const float* frequencies = nullptr;  // One for each pair, from pack_floats.
  float scale = 1;                     // Multiplies cos and sin.
};

// One layer's causal attention. A row of `qkv` is its query heads, key heads, then value heads.
struct Attention {
  int layer = 0;    // In the cache, which also gives kv_heads and head_dim.
  float scale = 1;  // Of the scores.
  int window = 0;   // Key k is visible to query q when q - window < k <= q. 0: no window.
  Norm query_norm;  // RMS over each head, before RoPE.
  Norm key_norm;
  // [query_heads], or null: the logit of one more key, which all queries see and whose value is 0.
  // It is not scaled.
  const float* sinks = nullptr;
  Norm value_norm;
  float score_cap = 0;  // If not 0, a scaled score s becomes score_cap * tanh(s / score_cap).
  // Each query head is followed by as many gates, whose sigmoids multiply its result.
  bool gated = false;
  bool stores = true;  // If not, a row has only queries, and an earlier call stored its layer.
  int frees = 1;       // How many layers of the cache it adds to CachePort::passed_layers.
};

// What Backend::multiply takes of a row of factors.
enum class Factors : uint8_t { kEach, kSigmoidOfFirst };

// The projections of a LatentShape, in the layouts of the back end that packed them, which extends
// and owns it.
struct Expansion {};

// One layer's causal latent attention. RoPE pairs element 2j with 2j + 1.
struct LatentAttention {
  int layer = 0;
  float scale = 1;   // Of the scores.
  Norm latent_norm;  // RMS, before the latent is stored.
  const Expansion* expansion = nullptr;
};

// Everything that a back end must know before the first weight arrives. Layers and heads are those
// of its own rank.
struct BackendOptions {
  DType dtype = DType::kBFloat16;  // Of the weights and the cache, where they are not quantized.
  bool float8_cache = false;
  StepLimits limits{};
  CacheSpec cache;
  int query_heads = 0;
  int vocabulary = 0;
  ExpertsShape experts;
  AdapterLimits adapters;
  int extra_operations = 0;    // About how many a step has besides those of plain layers.
  int threads = 1;             // Host threads, for kernels or for loading.
  double memory_fraction = 1;  // Of the device's memory, for everything together.
  int gpu = 0;                 // Among those that are visible.
  int gpu_sharers = 1;         // The ranks on it.
  Peers peers;
  int overlap_rows = kOverlapRows;  // 0: never.
  bool reports_layers = false;      // CachePort::passed_layers should keep up with a step.
  bool can_release = false;         // Backend::release may be called.

  bool overlaps(int rows) const { return overlap_rows > 0 && rows >= overlap_rows; }
  DType cache_dtype() const { return float8_cache ? DType::kFloat8 : dtype; }
};

// Refuses what no back end runs.
inline void check_options(const BackendOptions& options) {
  if (options.cache.latent && options.float8_cache) {
    throw InputError("latent attention has no FP8 cache; leave out --kv-cache-dtype");
  }
  const ExpertsShape shape = options.experts;
  if (shape.experts > kMaxExperts || shape.top_k > kMaxTopK || shape.top_k > shape.experts) {
    throw InputError(
        "the model chooses {} of {} experts; use one that chooses up to {} of up to {}",
        shape.top_k, shape.experts, kMaxTopK, kMaxExperts);
  }
}

// Constructors and start-up calls throw InputError for a dtype or shape that they cannot run. One
// thread at a time uses a back end, not always the same one. Two with the same dtype on one device
// take each other's weights and matrices, while neither has overlap_rows or a step in flight.
class Backend {
 public:
  virtual ~Backend() = default;

  virtual std::string description() const = 0;  // "NVIDIA H100 80GB HBM3", "CPU, AVX2, 8 threads"

  // Start-up. Nothing is allocated on the device after `start`.

  virtual size_t free_bytes() const = 0;               // What the calls below may still take.
  virtual size_t bytes_to_start() const { return 0; }  // Besides the cache. It is not among those.
  virtual const Linear& pack(const LinearSource& source) = 0;
  // For Rows::kRouted: one source for each of the rank's `share_of` the experts. They are alike
  // but for their values.
  virtual const Linear& pack_experts(std::span<const LinearSource> experts) = 0;
  // weight: [query_heads * (plain + value), rank], each head's key and then its value. It is held
  // in the dtype, however it is stored.
  virtual const Expansion& pack_expansion(const MatrixSource& weight) = 0;
  virtual const float* pack_floats(std::span<const float> values) = 0;
  virtual Matrix allocate(Rows rows, int cols, Role role) = 0;
  // A Role::kLinearInput in the form that `reader` takes. Both operations are given the result,
  // which shares its memory with every other form of `matrix`.
  virtual Matrix input_for(const Linear& reader, const Matrix& matrix, Writer writer) = 0;
  // Allocates the cache. `forward` is what every step runs: it calls the operations below, and the
  // same ones every time, as a back end may record it now and replay the recording instead.
  virtual void start(int pages, std::function<void()> forward) = 0;
  virtual void allocate_states(int states) = 0;  // Before `start`, if any layer is recurrent.
  // After `start`, before the first step. The second has states for pages, and key heads.
  virtual std::unique_ptr<CachePort> open_cache() = 0;
  virtual std::unique_ptr<CachePort> open_states() = 0;

  // Steps. They run in the order of submission, so a page or slot may be given away at once.

  // How many submitted steps keep the device busy: 1 if `submit` does the work itself, else 2.
  // Every back end accepts 2.
  virtual int steps_in_flight() const = 0;
  // Zero if a token's bits do not depend on whether it was given or generated. Otherwise they do,
  // and this bounds the summed lengths of a step's sequences that have rows of their prompt. Each
  // counts to its last such row, in whole pages. Any one sequence fits. With recurrent layers, a
  // sequence's rows of its prompt must then also begin with a page.
  virtual int prompt_context_tokens() const = 0;
  // A step takes about as long as if its rows were rounded up to a multiple of this.
  virtual int row_tile() const = 0;
  virtual void submit(const Step& step) = 0;  // `step` is not used after the call.
  // A step with masks stops short of its sampling until this gives them: [masks, mask_words], none
  // empty. It must be the only unread step by then, and no other may be submitted in between.
  virtual void sample_masked(std::span<const MaskWord> masks) = 0;
  // The oldest unread step's results, one for each output. Valid until the next submit or wait.
  virtual std::span<const SampleResult> wait() = 0;
  virtual ExpertLoad expert_load() const = 0;  // Up to the last step that was waited for, at least.

  // Upkeep, after `start` and with no step in flight. Repeating a call does no harm.

  // Gives the memory back to the system, and keeps its addresses. No step may run until `restore`,
  // after which it has its contents again if they were kept. What `pack_floats` made stays.
  virtual void release(MemoryTag tag, bool keeps_contents) = 0;
  // One or more. Throws UnavailableError if memory is short.
  virtual void restore(const MemoryTags& tags) = 0;
  // New values in the same place. A source for each of the Linear's experts, or one. Weights are
  // converted to how it is held, but block scales and 4 bits must come as such, in the same form.
  virtual void repack(const Linear& linear, std::span<const LinearSource> sources) = 0;
  virtual void repack_expansion(const Expansion& expansion, const MatrixSource& weight) = 0;
  virtual void repack_floats(const float* packed, std::span<const float> values) = 0;
  virtual void end_repacking() {}  // Frees what those three took in passing.
  // For the sequences that have this adapter, within the AdapterLimits.
  virtual void adapt(AdapterId adapter, std::span<const LinearChange> changes) = 0;
  virtual void drop_adapter(AdapterId adapter) = 0;

  // Operations, inside `forward` only. On Rows::kOutputs they do nothing if the step has none.

  // out = the row of `tokens` for each token, times `scale` as the dtype rounds it, plus the row of
  // `positions` (if any) for its position.
  virtual void embed(const Linear& tokens, float scale, const Linear* positions,
                     const Matrix& out) = 0;
  // angles = [cos | sin] of float(position) * frequency, times the scale.
  virtual void rotary_angles(const Rotary& rotary, const Matrix& angles) = 0;
  // Copies each output's row. Both are of Role::kHidden.
  virtual void gather(const Matrix& tokens, const Matrix& outputs) = 0;
  // From a Role::kHidden. `out` has no codes.
  virtual void copy(Rows rows, const Matrix& in, const Matrix& out) = 0;
  // Tensor ranks may each write a part of `out`, and get the others' as they read it. So all that
  // read it come before anything is added to `in`.
  virtual void normalize(Rows rows, const Norm& norm, const Matrix& in, const Matrix& out) = 0;
  // sum = (sum + norm(branch)) * scale[0], in which a null scale is 1. Both are of Role::kHidden.
  // It leaves zeros in `branch`, as `allocate` does, for the next block to add to.
  virtual void add_normalized(Rows rows, const Norm& norm, const Matrix& branch, const float* scale,
                              const Matrix& sum) = 0;
  // From two of Role::kHidden to a Role::kLinearInput, which it writes as Writer::kLinear.
  virtual void multiply(Rows rows, const Matrix& in, Factors kind, const Matrix& factors,
                        const Matrix& out) = 0;
  virtual void cap_logits(float cap, const Matrix& logits) = 0;  // To cap * tanh(logit / cap).
  virtual void linear(Rows rows, const Linear& weight, const Matrix& in, const Matrix& out) = 0;
  // Normalizes and rotates (if there are angles) q and k, stores k and v in the cache, and attends.
  // All rows are stored first, so a sequence may read a page that another fills in the same step.
  // May overwrite `qkv`. out: [tokens, query_heads * head_dim]
  virtual void attention(const Attention& layer, const Matrix& qkv, const Matrix* angles,
                         const Matrix& out) = 0;
  // The like for latent attention. It may overwrite both inputs.
  //   queries  [tokens, query_heads * (plain + rotary)]
  //   latents  [tokens, rank + rotary]
  //   out      [tokens, query_heads * value]
  virtual void latent_attention(const LatentAttention& layer, const Matrix& queries,
                                const Matrix& latents, const Matrix& angles, const Matrix& out) = 0;
  // As delta_rule.h defines it, on the states that Step::states names. It writes as
  // Writer::kLinear, and may overwrite both inputs. out: [tokens, value_heads * value_dim]
  virtual void delta_rule(const DeltaRule& layer, const Matrix& inputs, const Matrix& gates,
                          const Matrix& out) = 0;

  // Between ranks. Those of a group run the same operations on the same step.

  // Each tensor rank has written its `columns_of` the matrix, and gets those of the others.
  virtual void share_columns(Rows rows, const Matrix& matrix) = 0;
  // The tokens' rows, to the next stage and from the one before.
  virtual void send_on(const Matrix& residual) = 0;
  virtual void take_over(const Matrix& residual) = 0;

  // Experts take `route`, `dispatch`, a `linear` on Rows::kRouted for each of their products, and
  // `combine`, in this order. Operations on other rows may come in between. Where ranks hold whole
  // experts, each tensor rank sends its `share_of` the rows to them. Where they hold parts,
  // `combine` sums over the tensor ranks, as a linear layer does.

  // Chooses each row's experts, as experts.h defines it. logits: [rows, experts]
  virtual void route(Rows rows, const Routing& routing, const Matrix& logits) = 0;
  // Copies each row of `in`, which has no codes, to its rows of `routed`.
  virtual void dispatch(const Matrix& in, const Matrix& routed) = 0;
  // Adds each row's results, times their weights, to `residual`: in FP32, in the order of choice.
  virtual void combine(const Matrix& routed, const Matrix& residual) = 0;

  // Produces the step's results, as sampling.h defines them. Overwrites `logits`. It is the last
  // operation, and may run after `forward` has returned.
  virtual void sample(const Matrix& logits) = 0;

  // Copies between a matrix and dense host floats, outside `forward`, with no step in flight. For
  // tests and benchmarks. With codes, `write` quantizes and `read` multiplies by the scales.

  virtual void write(const Matrix& matrix, std::span<const float> values) = 0;
  virtual std::vector<float> read(const Matrix& matrix, int rows) = 0;
};

}  // namespace warploom
