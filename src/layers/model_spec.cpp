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
    if (const auto& inputs = model.layer_inputs) {
      add(inputs->table, inputs->norm);
      add_plain(inputs->projection);
    }
    add(model.layers);
    if (model.samples) add(model.final_norm);
    const bool borrows_head = draft && draft->borrows_head;
    if (model.samples && (!model.tied || model.head_apart) && !borrows_head) add(model.head);
    if (draft) add(draft->token_norm, draft->feature_norm, draft->fusion, draft->join);
  }

  std::vector<TensorSpec> all;
  std::vector<TensorSpec> matrices;
  std::vector<TensorSpec> plain;  // Projections that are never quantized, and yet adaptable.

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
  void add_plain(const ProjectionSpec& projection) {
    add(projection.weight, projection.bias);
    plain.push_back(projection.weight);
  }
  void add(const DeltaSpec& spec) {
    add(spec.inputs, spec.taps[0], spec.taps[1], spec.taps[2], spec.log_rates, spec.biases,
        spec.norm, spec.output);
    for (const ProjectionSpec& gate : spec.gates) add_plain(gate);
  }
  void add(const ExpertNormsSpec& spec) {
    add(spec.router, spec.experts, spec.after_mlp, spec.after_experts);
  }
  void add(const LayerInputSpec& spec) {
    add_plain(spec.mlp.up);
    add(spec.mlp.down, spec.norm);
  }
  void add(const AttentionSpec& spec) {
    add(spec.qkv, spec.query_norm, spec.key_norm, spec.sinks, spec.output);
  }
  void add(const QueryExpansionSpec& spec) { add(spec.norm, spec.projection); }
  void add(const LatentAttentionSpec& spec) {
    add(spec.query, spec.query_expansion, spec.latent, spec.latent_norm, spec.expansion,
        spec.output);
  }
  void add(const MlpSpec& spec) {
    add(spec.gate, spec.up, spec.down);
    if (spec.weight) add_plain(*spec.weight);
  }
  void add(const ExpertsSpec& spec) {
    add(spec.router.weight, spec.router.bias, spec.selection_bias, spec.scales, spec.mlps);
  }
  void add(const LayerSpec& layer) {
    add(layer.attention_norm);
    std::visit([this](const auto& attention) { add(attention); }, layer.attention);
    add(layer.mlp_norm, layer.mlp, layer.experts, layer.after_attention, layer.after_mlp,
        layer.expert_norms, layer.input, layer.scale);
  }
};

}  // namespace

std::vector<TensorSpec> tensors_of(const ModelSpec& model) { return TensorLists(model).all; }

std::vector<TensorSpec> layer_matrices(const ModelSpec& model) {
  return TensorLists(model).matrices;
}

std::vector<TensorSpec> adaptable_matrices(ModelSpec model) {
  for (LayerSpec& layer : model.layers) layer.experts.reset();
  TensorLists lists(model);
  lists.matrices.insert(lists.matrices.end(), lists.plain.begin(), lists.plain.end());
  return lists.matrices;
}

CacheSpec cache_of(const ModelSpec& model) {
  CacheSpec cache;
  cache.latent = model.shape.latent;
  cache.delta = model.shape.delta;
  for (const LayerSpec& layer : model.layers) {
    const auto* attention = std::get_if<AttentionSpec>(&layer.attention);
    if (std::holds_alternative<DeltaSpec>(layer.attention)) {
      ++cache.recurrent_layers;
    } else if (!layer.shares()) {
      cache.layers.push_back(model.shape.heads(attention != nullptr && attention->slides));
    }
  }
  return cache;
}

int extra_operations(const ModelSpec& model) {
  int count = 0;
  for (const LayerSpec& layer : model.layers) {
    if (layer.shares()) count += 8;  // The cache does not count it.
    if (std::holds_alternative<DeltaSpec>(layer.attention)) count += 2;
    if (layer.after_attention) count += 1;
    if (layer.after_mlp) count += 1;
    if (layer.mlp && layer.mlp->weight) count += 3;
    if (layer.expert_norms) count += 4;
    if (layer.input) count += 7;
  }
  return count;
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
