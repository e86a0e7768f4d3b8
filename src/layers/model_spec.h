// A model as data: which blocks, and which tensors each takes. It knows nothing of devices.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "backend/backend.h"
#include "checkpoint/checkpoint.h"
#include "layers/rope.h"

namespace warploom {

struct ProjectionSpec {
  TensorSpec weight;  // [outputs, inputs]
  std::optional<TensorSpec> bias;
};

struct NormSpec {
  Norm::Kind kind = Norm::Kind::kRms;
  float epsilon = 0;
  TensorSpec weight;
  std::optional<TensorSpec> bias;
};

// Grouped-query attention. Scores are scaled by 1 / sqrt(head_dim).
struct AttentionSpec {
  // Stacked, their outputs are the query, key, then value heads. All have a bias, or none.
  std::vector<ProjectionSpec> qkv;
  ProjectionSpec output;
  int window = 0;  // 0: none.
  std::optional<NormSpec> query_norm;
  std::optional<NormSpec> key_norm;
};

struct MlpSpec {
  std::optional<ProjectionSpec> gate;  // Has a bias if `up` has.
  ProjectionSpec up;
  ProjectionSpec down;
  Activation activation = Activation::kNone;
};

// x += attention(attention_norm(x)); x += mlp(mlp_norm(x))
struct LayerSpec {
  NormSpec attention_norm;
  AttentionSpec attention;
  NormSpec mlp_norm;
  MlpSpec mlp;
};

// The sizes that all layers share.
struct ModelShape {
  int vocabulary = 0;
  int max_positions = 0;
  int layers = 0;
  int hidden = 0;
  int mlp_width = 0;
  int query_heads = 0;
  int kv_heads = 0;
  int head_dim = 0;
};

struct ModelSpec {
  ModelShape shape;
  TensorSpec token_embedding;
  std::optional<TensorSpec> position_embedding;
  std::optional<RopeSpec> rope;
  std::vector<LayerSpec> layers;
  NormSpec final_norm;
  TensorSpec head;
  bool tied = false;  // token_embedding serves as the head.
  NamingRules naming;
};

// Every tensor that the decoder reads, once.
std::vector<TensorSpec> tensors_of(const ModelSpec& model);

// A module's name in a checkpoint: WeightPath("model.layers") / 3 / "mlp".
class WeightPath {
 public:
  explicit WeightPath(std::string name) : name_(std::move(name)) {}

  WeightPath operator/(const std::string& child) const { return WeightPath(name_ + "." + child); }
  WeightPath operator/(int index) const { return *this / std::to_string(index); }

  // Its tensors, which PyTorch calls `weight` and `bias`.
  TensorSpec matrix(int rows, int cols) const;
  ProjectionSpec projection(int outputs, int inputs, bool has_bias) const;
  NormSpec rms_norm(int width, float epsilon) const;
  NormSpec layer_norm(int width, float epsilon) const;

 private:
  TensorSpec bias(int width) const;

  std::string name_;
};

}  // namespace warploom
