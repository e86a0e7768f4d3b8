#include "layers/shard.h"

#include <algorithm>
#include <span>
#include <string_view>
#include <utility>

namespace warploom {
namespace {

template <typename T>
std::vector<T> slice(const std::vector<T>& all, Share share) {
  return {all.begin() + share.first, all.begin() + share.end()};
}

ProjectionSpec with_outputs(const ProjectionSpec& projection, Share outputs) {
  ProjectionSpec part{projection.weight.with_rows(outputs)};
  if (projection.bias) part.bias = projection.bias->with_cols(outputs);
  return part;
}

// Each range of the stack's outputs lies in one of its parts.
std::vector<ProjectionSpec> with_outputs(const std::vector<ProjectionSpec>& stack,
                                         const std::vector<Share>& ranges) {
  std::vector<ProjectionSpec> parts;
  for (Share rows : ranges) {
    auto part = stack.begin();
    for (; rows.first >= part->weight.rows; ++part) rows.first -= part->weight.rows;
    parts.push_back(with_outputs(*part, rows));
  }
  return parts;
}

Share query_heads_of(int query_heads, int kv_heads, int ranks, int index) {
  const Share own = kv_heads_of(kv_heads, ranks, index);
  const int group = query_heads / kv_heads;
  if (ranks <= kv_heads) return own.times(group);
  const Share within = share_of(group, ranks / kv_heads, index % (ranks / kv_heads));
  return {own.first * group + within.first, within.count};
}

class TensorCutter {
 public:
  TensorCutter(const ModelShape& shape, const Peers& peers, int mlp_unit)
      : shape_(shape),
        group_(peers.tensor),
        cuts_experts_(peers.experts.size() == 1),
        mlp_unit_(mlp_unit),
        query_heads_(
            query_heads_of(shape.query_heads, shape.kv_heads, group_.size(), group_.index())) {}

  void cut(ModelSpec& model) const {
    ModelShape& shape = model.shape;
    shape.query_heads = query_heads_.count;
    shape.kv_heads = own_of(shape_.kv_heads).count;
    if (shape.sliding) shape.sliding->kv_heads = own_of(shape.sliding->kv_heads).count;
    if (shape.delta.key_heads > 0) {
      shape.delta.key_heads = own_of(shape_.delta.key_heads).count;
      shape.delta.value_heads = shape.delta.key_heads * shape_.delta.group();
    }
    const Share hidden = columns_of(shape_.hidden, group_.size(), group_.index());
    model.token_embedding = model.token_embedding.with_cols(hidden);
    if (auto& positions = model.position_embedding) positions = positions->with_cols(hidden);
    model.head = model.head.with_rows(columns_of(shape_.vocabulary, group_.size(), group_.index()));
    for (LayerSpec& layer : model.layers) {
      std::visit([this](auto& attention) { this->cut(attention); }, layer.attention);
      if (layer.mlp) cut(*layer.mlp);
      if (layer.input) cut(layer.input->mlp);
      if (!layer.experts || !cuts_experts_) continue;
      for (MlpSpec& mlp : layer.experts->mlps) cut(mlp);
    }
  }

 private:
  Share own_of(int heads) const { return kv_heads_of(heads, group_.size(), group_.index()); }

  // The ranks' results are summed, so only the first adds the bias.
  ProjectionSpec with_inputs(const ProjectionSpec& projection, Share inputs) const {
    return {projection.weight.with_cols(inputs),
            group_.index() == 0 ? projection.bias : std::nullopt};
  }

  void cut(AttentionSpec& spec) const {
    const auto [kv_heads, dim] = shape_.heads(spec.slides);
    const int query_dim = spec.gated ? 2 * dim : dim;
    std::vector<Share> ranges = {query_heads_.times(query_dim)};
    const Share own = own_of(kv_heads).times(dim);
    for (int part = 0; part < (spec.shares ? 0 : 2); ++part) {
      ranges.push_back(
          {shape_.query_heads * query_dim + part * kv_heads * dim + own.first, own.count});
    }
    spec.qkv = with_outputs(spec.qkv, ranges);
    spec.output = with_inputs(spec.output, query_heads_.times(dim));
    if (spec.sinks) spec.sinks = spec.sinks->with_cols(query_heads_);
  }

  void cut(LatentAttentionSpec& spec) const {
    const auto [rank, rotary, plain, value] = shape_.latent.value();
    ProjectionSpec& query = spec.query_expansion ? spec.query_expansion->projection : spec.query;
    query = with_outputs(query, query_heads_.times(plain + rotary));
    spec.expansion = spec.expansion.with_rows(query_heads_.times(plain + value));
    spec.output = with_inputs(spec.output, query_heads_.times(value));
  }

  void cut(DeltaSpec& spec) const {
    const DeltaShape& delta = shape_.delta;
    const Share heads = own_of(delta.key_heads);
    const Share members = heads.times(delta.group());
    const Share keys = heads.times(delta.key_dim);
    const Share values = members.times(delta.value_dim);
    if (delta.by_key_heads) {
      spec.inputs =
          with_outputs(spec.inputs, std::vector{heads.times(delta.inputs() / delta.key_heads)});
      spec.gates = with_outputs(spec.gates, std::vector{members.times(2)});
    } else {
      const auto [q, k, v, z, b, a] = delta.columns_of(heads.first);
      spec.inputs = with_outputs(
          spec.inputs, {{q, keys.count}, {k, keys.count}, {v, values.count}, {z, values.count}});
      spec.gates = with_outputs(spec.gates, {Share{b, members.count}, Share{a, members.count}});
    }
    spec.taps = {spec.taps[0].with_cols(keys), spec.taps[1].with_cols(keys),
                 spec.taps[2].with_cols(values)};
    spec.log_rates = spec.log_rates.with_cols(members);
    spec.biases = spec.biases.with_cols(members);
    spec.output = with_inputs(spec.output, values);
  }

  void cut(MlpSpec& mlp) const {
    const Share width = columns_of(mlp.up.weight.rows, group_.size(), group_.index(), mlp_unit_);
    if (mlp.gate) mlp.gate = with_outputs(*mlp.gate, width);
    mlp.up = with_outputs(mlp.up, width);
    mlp.down = with_inputs(mlp.down, width);
  }

  const ModelShape& shape_;
  const Group& group_;
  bool cuts_experts_;
  int mlp_unit_;
  Share query_heads_;
};

int narrowest_cut(const ModelSpec& model, const Parallelism& parallelism) {
  int width = std::min(model.shape.hidden, model.shape.vocabulary);
  for (const LayerSpec& layer : model.layers) {
    if (layer.mlp) width = std::min(width, layer.mlp->up.weight.rows);
    if (layer.input) width = std::min(width, layer.input->mlp.up.weight.rows);
    if (!layer.experts || parallelism.experts) continue;
    width = std::min(width, layer.experts->mlps.front().up.weight.rows);
  }
  return width;
}

void check_heads(const ModelShape& shape, int ranks) {
  for (const bool slides : {false, true}) {
    const int kv_heads = shape.heads(slides).kv_heads;
    if (ranks > kv_heads && ranks % kv_heads != 0) {
      throw InputError(
          "--tensor-parallel-size is {}, and the model has {} KV heads; give at most that, or a "
          "multiple",
          ranks, kv_heads);
    }
    const bool is_even = shape.query_heads % ranks == 0 && std::max(ranks, kv_heads) % ranks == 0;
    if (is_even || shape.heads(true).kv_heads == shape.kv_heads) continue;
    throw InputError(
        "--tensor-parallel-size is {}, and the model's layers have {} or {} KV heads for {} query "
        "heads; give a size that splits them all evenly",
        ranks, shape.kv_heads, shape.heads(true).kv_heads, shape.query_heads);
  }
}

void check_stages(const ModelSpec& model, int stages) {
  const auto shares = [](const LayerSpec& layer) { return layer.shares().has_value(); };
  if (stages > 1 && (model.layer_inputs || std::ranges::any_of(model.layers, shares))) {
    throw InputError(
        "--pipeline-parallel-size is {}, but the model's late layers read what its early ones "
        "wrote; use --tensor-parallel-size",
        stages);
  }
  for (int stage = 0; stage < stages; ++stage) {
    const Share own = share_of(model.shape.layers, stages, stage);
    const auto recurs = [](const LayerSpec& layer) {
      return std::holds_alternative<DeltaSpec>(layer.attention);
    };
    if (!std::ranges::all_of(std::span(model.layers).subspan(own.first, own.count), recurs))
      continue;
    throw InputError(
        "--pipeline-parallel-size is {}, which leaves a stage only recurrent layers; lower it",
        stages);
  }
}

}  // namespace

void check_parallelism(const ModelSpec& model, const Parallelism& parallelism) {
  const ModelShape& shape = model.shape;
  const auto at_most = [](std::string_view flag, int size, int count, std::string_view what) {
    if (size <= count) return;
    throw InputError("{} is {}, but the model has only {} {}; lower it", flag, size, count, what);
  };
  constexpr std::string_view kTensor = "--tensor-parallel-size";
  at_most("--pipeline-parallel-size", parallelism.pipeline, shape.layers, "layers");
  at_most(kTensor, parallelism.tensor, shape.query_heads, "heads");
  at_most(kTensor, parallelism.tensor, narrowest_cut(model, parallelism), "columns in a weight");
  if (shape.delta.key_heads > 0) {
    at_most(kTensor, parallelism.tensor, shape.delta.key_heads, "recurrent key heads");
  }
  check_heads(shape, parallelism.tensor);
  check_stages(model, parallelism.pipeline);
  if (!parallelism.experts) return;
  if (shape.experts.experts == 0) {
    throw InputError("--enable-expert-parallel needs a model with experts; leave it out");
  }
  at_most("--tensor-parallel-size times --data-parallel-size",
          parallelism.tensor * parallelism.data, shape.experts.experts, "experts");
}

ModelSpec shard_of(const ModelSpec& model, const Peers& peers, int mlp_unit) {
  ModelSpec shard = model;
  shard.layers = slice(model.layers, share_of(model.shape.layers, peers.pipeline));
  shard.shape.layers = static_cast<int>(shard.layers.size());
  shard.embeds = peers.pipeline.index() == 0;
  shard.samples = peers.pipeline.index() == peers.pipeline.size() - 1;
  if (model.tied && (peers.pipeline.size() > 1 || peers.tensor.size() > 1)) {
    shard.head_apart = true;
    shard.head = model.token_embedding;
  }
  for (LayerSpec& layer : shard.layers) {
    if (!layer.experts) continue;
    layer.experts->mlps =
        slice(layer.experts->mlps, share_of(model.shape.experts.experts, peers.experts));
  }
  if (peers.tensor.size() > 1) TensorCutter(model.shape, peers, mlp_unit).cut(shard);
  return shard;
}

}  // namespace warploom
