// A model as data: which blocks, and which tensors each takes. It knows nothing of devices.
#pragma once

#include <array>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "backend/backend.h"
#include "checkpoint/checkpoint.h"
#include "layers/rope.h"

namespace warploom {

struct ProjectionSpec {
  TensorSpec weight;  // [outputs, inputs]
  std::optional<TensorSpec> bias;

  bool operator==(const ProjectionSpec&) const = default;
};

struct NormSpec {
  Norm::Kind kind = Norm::Kind::kRms;
  float epsilon = 0;
  TensorSpec weight;
  std::optional<TensorSpec> bias;

  bool operator==(const NormSpec&) const = default;
};

// Grouped-query attention.
struct AttentionSpec {
  // Stacked, their outputs are the query, key, then value heads. All have a bias, or none.
  std::vector<ProjectionSpec> qkv;
  ProjectionSpec output;
  int window = 0;  // 0: none.
  std::optional<NormSpec> query_norm;
  std::optional<NormSpec> key_norm;
  std::optional<TensorSpec> sinks;  // [query_heads]
  bool slides = false;              // It takes the model's sliding heads and RoPE, if it has any.
  std::optional<float> scale;       // Of the scores. None: 1 / sqrt(head_dim).
  float score_cap = 0;              // These two are as in Attention.
  bool gated = false;
  bool norms_values = false;  // As `key_norm` does, but without weights.
  // An earlier layer whose keys and values it attends to. `qkv` then gives only queries.
  std::optional<int> shares;

  bool operator==(const AttentionSpec&) const = default;
};

// The second half of a query projection of low rank.
struct QueryExpansionSpec {
  NormSpec norm;
  ProjectionSpec projection;

  bool operator==(const QueryExpansionSpec&) const = default;
};

// Its sizes are those of ModelShape::latent.
struct LatentAttentionSpec {
  ProjectionSpec query;  // Gives the queries, or what `query_expansion` takes.
  std::optional<QueryExpansionSpec> query_expansion;
  ProjectionSpec latent;  // Gives the latent, then the rotary key.
  NormSpec latent_norm;
  TensorSpec expansion;
  ProjectionSpec output;
  float scale = 1;  // Of the scores.

  bool operator==(const LatentAttentionSpec&) const = default;
};

// A recurrent layer. Its sizes are those of ModelShape::delta.
struct DeltaSpec {
  std::vector<ProjectionSpec> inputs;  // Stacked, these two give what Backend::delta_rule takes.
  std::vector<ProjectionSpec> gates;
  std::array<TensorSpec, 3> taps;  // Of q, k and v.
  TensorSpec log_rates;
  TensorSpec biases;
  NormSpec norm;
  ProjectionSpec output;

  bool operator==(const DeltaSpec&) const = default;
};

struct MlpSpec {
  std::optional<ProjectionSpec> gate;  // Has a bias if `up` has.
  ProjectionSpec up;
  ProjectionSpec down;
  Activation activation = Activation::kNone;
  // Only beside experts. The sigmoid of its one output multiplies the MLP's result.
  std::optional<ProjectionSpec> weight;

  bool operator==(const MlpSpec&) const = default;
};

struct ExpertsSpec {
  ProjectionSpec router;
  Routing routing;  // But for its arrays:
  std::optional<TensorSpec> selection_bias;
  std::optional<TensorSpec> scales;
  std::vector<MlpSpec> mlps;  // Alike but for their names.
  std::string module;         // If not empty, the files may have them stacked under this name.

  bool operator==(const ExpertsSpec&) const = default;
};

// Where an MLP and experts have norms of their own, before and after. `mlp_norm` is the MLP's.
struct ExpertNormsSpec {
  NormSpec router;
  NormSpec experts;
  NormSpec after_mlp;
  NormSpec after_experts;

  bool operator==(const ExpertNormsSpec&) const = default;
};

// x += norm(down(activation(up(x)) * the layer's input)), with inputs as in LayerInputsSpec.
struct LayerInputSpec {
  MlpSpec mlp;
  NormSpec norm;

  bool operator==(const LayerInputSpec&) const = default;
};

// x += after_attention(attention(attention_norm(x)))
// x += after_mlp(mlp(y) + experts(y)), with y = mlp_norm(x)
struct LayerSpec {
  NormSpec attention_norm;
  std::variant<AttentionSpec, LatentAttentionSpec, DeltaSpec> attention;
  NormSpec mlp_norm;
  std::optional<MlpSpec> mlp;  // A layer has this, experts or both.
  std::optional<ExpertsSpec> experts;
  std::optional<NormSpec> after_attention;
  std::optional<NormSpec> after_mlp;
  // These three need `after_mlp`.
  std::optional<ExpertNormsSpec> expert_norms;
  std::optional<LayerInputSpec> input;
  std::optional<TensorSpec> scale;  // Its one value multiplies x at the end.

  std::optional<int> shares() const {  // As in AttentionSpec.
    const auto* plain = std::get_if<AttentionSpec>(&attention);
    return plain != nullptr ? plain->shares : std::nullopt;
  }

  bool operator==(const LayerSpec&) const = default;
};

// The sizes that all layers share.
struct ModelShape {
  int vocabulary = 0;
  int max_positions = 0;
  int layers = 0;
  int hidden = 0;
  int mlp_width = 0;  // In layers without experts.
  int query_heads = 0;
  int kv_heads = 0;
  int head_dim = 0;
  std::optional<LatentShape> latent;  // As in CacheSpec.
  ExpertsShape experts;
  std::optional<KvShape> sliding;  // Of the layers that slide, where theirs differ.
  DeltaShape delta;

  KvShape heads(bool slides) const {
    return slides && sliding ? *sliding : KvShape{kv_heads, head_dim};
  }
  bool operator==(const ModelShape&) const = default;
};

// A further input for each layer, side by side:
//   (table[token] * sqrt(width) + norm(projection(embedding))) / sqrt(2)
struct LayerInputsSpec {
  TensorSpec table;
  ProjectionSpec projection;
  NormSpec norm;  // Its width is that of one layer's.
};

// What makes a model of one layer a draft head. Its row reads a token, and the features of the row
// before: those of its target, or its own in the steps that follow.
//   pair = [token_norm(embedding), feature_norm(features)]
struct DraftHeadSpec {
  NormSpec token_norm;
  NormSpec feature_norm;
  // The target's features are `fusion` of the residuals that enter these layers, side by side, and
  // its own are its last residual. Without taps, both are what the final norm gives.
  std::vector<int> taps;
  std::optional<ProjectionSpec> fusion;
  // From the pair to the residual. Without it, attention reads the pair in place of its norm's
  // result, and the residual is the features.
  std::optional<ProjectionSpec> join;
  bool norms_residual = false;  // Then those after feature_norm.
  // The target's serve in place of its own.
  bool borrows_embedding = false;
  bool borrows_head = false;
};

struct ModelSpec {
  ModelShape shape;
  TensorSpec token_embedding;
  std::optional<TensorSpec> position_embedding;
  std::optional<RopeSpec> rope;
  std::vector<LayerSpec> layers;
  NormSpec final_norm;
  TensorSpec head;
  bool tied = false;        // token_embedding serves as the head.
  bool head_apart = false;  // Even so, as a rank has different parts of the two.
  NamingRules naming;
  // Of a pipeline's stages, only the first embeds and only the last samples.
  bool embeds = true;
  bool samples = true;
  std::optional<DraftHeadSpec> draft_head;
  std::optional<RopeSpec> sliding_rope;  // Of the layers that slide, where theirs differs.
  float embedding_scale = 1;
  bool outgrows_float16 = false;  // Its trained residual does.
  float logit_cap = 0;            // 0: none.
  std::optional<LayerInputsSpec> layer_inputs;
  int context_tokens = 0;  // The longest sequence that is admitted. 0: as long as the model allows.

  const RopeSpec& rope_of(bool slides) const {
    return slides && sliding_rope ? *sliding_rope : rope.value();
  }
  int rotary_width(bool slides) const {
    return shape.latent ? shape.latent->rotary
                        : rope_of(slides).width(shape.heads(slides).head_dim);
  }
  std::vector<float> frequencies(bool slides) const {
    return rope_frequencies(rope_of(slides), rotary_width(slides),
                            context_tokens > 0 ? context_tokens : shape.max_positions);
  }
};

CacheSpec cache_of(const ModelSpec& model);
int extra_operations(const ModelSpec& model);  // As in BackendOptions.

// Every tensor that the decoder reads, or part of one.
std::vector<TensorSpec> tensors_of(const ModelSpec& model);
// Those that a quantized model holds in fewer bits: not the routers, nor the latents' expansions.
std::vector<TensorSpec> layer_matrices(const ModelSpec& model);
// The projections that every token passes through, and so an adapter may change.
std::vector<TensorSpec> adaptable_matrices(ModelSpec model);

// A module's name in a checkpoint: WeightPath("model.layers") / 3 / "mlp".
class WeightPath {
 public:
  explicit WeightPath(std::string name) : name_(std::move(name)) {}

  WeightPath operator/(const std::string& child) const { return WeightPath(name_ + "." + child); }
  WeightPath operator/(int index) const { return *this / std::to_string(index); }

  const std::string& name() const { return name_; }

  TensorSpec floats(int width) const;  // If it names a tensor itself.

  // Its tensors, which PyTorch calls `weight` and `bias`.
  TensorSpec matrix(int rows, int cols) const;
  ProjectionSpec projection(int outputs, int inputs, bool has_bias) const;
  NormSpec rms_norm(int width, float epsilon) const;
  NormSpec layer_norm(int width, float epsilon) const;

 private:
  std::string name_;
};

}  // namespace warploom
