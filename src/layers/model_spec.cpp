#include "layers/model_spec.h"

namespace warploom {
namespace {

class TensorLists {
 public:
  explicit TensorLists(const ModelSpec& model) {
    const std::optional<DraftHeadSpec>& draft = model.draft_head;
    if (model.embeds && !(draft && draft->borrows_embedding)) {
      add(model.token_embedding, model.position_embedding);
    }
    add(model.layers);
    if (model.samples) add(model.final_norm);
    const bool borrows_head = draft && draft->borrows_head;
    if (model.samples && (!model.tied || model.head_apart) && !borrows_head) add(model.head);
    if (draft) add(draft->token_norm, draft->feature_norm, draft->fusion, draft->join);
  }

  std::vector<TensorSpec> all;
  std::vector<TensorSpec> matrices;

 private:
  void add(const auto& first, const auto& second, const auto&... rest) {
    add(first);
    add(second, rest...);
  }
  template <typename T>
  void add(const std::optional<T>& part) {
    if (part) add(*part);
  }
  template <typename T>
  void add(const std::vector<T>& parts) {
    for (const T& part : parts) add(part);
  }

  void add(const TensorSpec& tensor) { all.push_back(tensor); }
  void add(const NormSpec& norm) { add(norm.weight, norm.bias); }
  void add(const ProjectionSpec& projection) {
    add(projection.weight, projection.bias);
    matrices.push_back(projection.weight);
  }
  void add(const AttentionSpec& spec) {
    add(spec.qkv, spec.query_norm, spec.key_norm, spec.sinks, spec.output);
  }
  void add(const QueryExpansionSpec& spec) { add(spec.norm, spec.projection); }
  void add(const LatentAttentionSpec& spec) {
    add(spec.query, spec.query_expansion, spec.latent, spec.latent_norm, spec.expansion,
        spec.output);
  }
  void add(const MlpSpec& spec) { add(spec.gate, spec.up, spec.down); }
  void add(const ExpertsSpec& spec) {
    add(spec.router.weight, spec.router.bias, spec.selection_bias, spec.mlps);
  }
  void add(const LayerSpec& layer) {
    add(layer.attention_norm);
    std::visit([this](const auto& attention) { add(attention); }, layer.attention);
    add(layer.mlp_norm, layer.mlp, layer.experts);
  }
};

}  // namespace

std::vector<TensorSpec> tensors_of(const ModelSpec& model) { return TensorLists(model).all; }

std::vector<TensorSpec> layer_matrices(const ModelSpec& model) {
  return TensorLists(model).matrices;
}

TensorSpec WeightPath::floats(int width) const {
  return {name_, TensorSpec::Kind::kBias, 1, width};
}

TensorSpec WeightPath::matrix(int rows, int cols) const {
  return {name_ + ".weight", TensorSpec::Kind::kMatrix, rows, cols};
}

ProjectionSpec WeightPath::projection(int outputs, int inputs, bool has_bias) const {
  ProjectionSpec spec{matrix(outputs, inputs)};
  if (has_bias) spec.bias = (*this / "bias").floats(outputs);
  return spec;
}

NormSpec WeightPath::rms_norm(int width, float epsilon) const {
  return {Norm::Kind::kRms, epsilon, {name_ + ".weight", TensorSpec::Kind::kScale, 1, width}};
}

NormSpec WeightPath::layer_norm(int width, float epsilon) const {
  return {Norm::Kind::kLayer, epsilon, rms_norm(width, epsilon).weight,
          (*this / "bias").floats(width)};
}

}  // namespace warploom
