#include "layers/shard.h"

#include <algorithm>
#include <array>
#include <string_view>
#include <utility>

namespace warploom {
namespace {

template <typename T>
std::vector<T> slice(const std::vector<T>& all, Share share) {
  return {all.begin() + share.first, all.begin() + share.end()};
}

TensorSpec cut(TensorSpec tensor, Share rows, Share cols) {
  tensor.cut = {rows.first, cols.first, tensor.rows, tensor.cols};
  tensor.rows = rows.count;
  tensor.cols = cols.count;
  return tensor;
}

TensorSpec with_rows(const TensorSpec& tensor, Share rows) {
  return cut(tensor, rows, {0, tensor.cols});
}

TensorSpec with_cols(const TensorSpec& tensor, Share cols) {
  return cut(tensor, {0, tensor.rows}, cols);
}

ProjectionSpec with_outputs(const ProjectionSpec& projection, Share outputs) {
  ProjectionSpec part{with_rows(projection.weight, outputs)};
  if (projection.bias) part.bias = with_cols(*projection.bias, outputs);
  return part;
}

class TensorCutter {
 public:
  TensorCutter(const ModelShape& shape, const Peers& peers, int mlp_unit)
      : shape_(shape),
        group_(peers.tensor),
        cuts_experts_(peers.experts.size() == 1),
        mlp_unit_(mlp_unit),
        kv_heads_(kv_heads_of(shape.kv_heads, group_.size(), group_.index())) {
    const int group_heads = shape.query_heads / shape.kv_heads;
    if (const int copies = group_.size() / shape.kv_heads; copies > 1) {
      query_heads_ = share_of(group_heads, copies, group_.index() % copies);
      query_heads_.first += kv_heads_.first * group_heads;
    } else {
      query_heads_ = kv_heads_.times(group_heads);
    }
  }

  void cut(ModelSpec& model) const {
    model.shape.query_heads = query_heads_.count;
    model.shape.kv_heads = kv_heads_.count;
    const Share hidden = columns_of(shape_.hidden, group_.size(), group_.index());
    model.token_embedding = with_cols(model.token_embedding, hidden);
    if (auto& positions = model.position_embedding) positions = with_cols(*positions, hidden);
    model.head =
        with_rows(model.head, columns_of(shape_.vocabulary, group_.size(), group_.index()));
    for (LayerSpec& layer : model.layers) {
      std::visit([this](auto& attention) { this->cut(attention); }, layer.attention);
      if (layer.mlp) cut(*layer.mlp);
      if (!layer.experts || !cuts_experts_) continue;
      for (MlpSpec& mlp : layer.experts->mlps) cut(mlp);
    }
  }

 private:
  // The ranks' results are summed, so only the first adds the bias.
  ProjectionSpec with_inputs(const ProjectionSpec& projection, Share inputs) const {
    return {with_cols(projection.weight, inputs),
            group_.index() == 0 ? projection.bias : std::nullopt};
  }

  void cut(AttentionSpec& spec) const {
    const int keys = shape_.query_heads + kv_heads_.first;
    const std::array heads = {query_heads_, Share{keys, kv_heads_.count},
                              Share{keys + shape_.kv_heads, kv_heads_.count}};
    std::vector<ProjectionSpec> parts;
    for (const Share own : heads) {
      Share rows = own.times(shape_.head_dim);  // Of the stack, in which they lie in one part.
      auto part = spec.qkv.begin();
      for (; rows.first >= part->weight.rows; ++part) rows.first -= part->weight.rows;
      parts.push_back(with_outputs(*part, rows));
    }
    spec.qkv = std::move(parts);
    spec.output = with_inputs(spec.output, query_heads_.times(shape_.head_dim));
    if (spec.sinks) spec.sinks = with_cols(*spec.sinks, query_heads_);
  }

  void cut(LatentAttentionSpec& spec) const {
    const auto [rank, rotary, plain, value] = shape_.latent.value();
    ProjectionSpec& query = spec.query_expansion ? spec.query_expansion->projection : spec.query;
    query = with_outputs(query, query_heads_.times(plain + rotary));
    spec.expansion = with_rows(spec.expansion, query_heads_.times(plain + value));
    spec.output = with_inputs(spec.output, query_heads_.times(value));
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
  Share kv_heads_;
};

int narrowest_cut(const ModelSpec& model, const Parallelism& parallelism) {
  int width = std::min(model.shape.hidden, model.shape.vocabulary);
  for (const LayerSpec& layer : model.layers) {
    if (layer.mlp) width = std::min(width, layer.mlp->up.weight.rows);
    if (!layer.experts || parallelism.experts) continue;
    width = std::min(width, layer.experts->mlps.front().up.weight.rows);
  }
  return width;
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
  if (parallelism.tensor > shape.kv_heads && parallelism.tensor % shape.kv_heads != 0) {
    throw InputError("{} is {}, and the model has {} KV heads; give at most that, or a multiple",
                     kTensor, parallelism.tensor, shape.kv_heads);
  }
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
