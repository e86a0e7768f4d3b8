#include "layers/decoder.h"

#include <algorithm>
#include <optional>
#include <variant>
#include <vector>

#include "layers/attention.h"
#include "layers/delta.h"
#include "layers/draft_head.h"
#include "layers/feed_forward.h"
#include "layers/latent_attention.h"
#include "layers/layer_inputs.h"
#include "layers/model_spec.h"

namespace warploom {
namespace {

using AnyAttention = std::variant<AttentionBlock, LatentAttentionBlock, DeltaBlock>;

struct Layer {
  Norm attention_norm;
  AnyAttention attention;
  Norm after_attention;
  Matrix sum;  // What attention adds to: the residual, unless a norm comes after.
  FeedForward feed_forward;
};

// For each layer: its place in the cache, or among the recurrent ones. The cache's layers are freed
// in order, so those from the first shared one on wait for the last that reads any.
std::vector<CachePlace> cache_places(const ModelSpec& model) {
  std::vector<CachePlace> places;
  int stored = 0;
  int recurrent = 0;
  size_t first_shared = model.layers.size();
  for (const LayerSpec& layer : model.layers) {
    if (const std::optional<int> owner = layer.shares()) {
      places.push_back({places[*owner].layer, 0});
      first_shared = std::min<size_t>(first_shared, *owner);
    } else {
      places.push_back(
          {std::holds_alternative<DeltaSpec>(layer.attention) ? recurrent++ : stored++});
    }
  }
  for (size_t i = first_shared; i + 1 < places.size(); ++i) {
    places.back().frees += std::exchange(places[i].frees, 0);
  }
  return places;
}

Layer pack_layer(const LayerSpec& layer, const ModelShape& shape, CachePlace place,
                 const Packer& packer, Activations& activations) {
  const Norm norm = packer.norm(layer.attention_norm);
  const auto attention = [&]() -> AnyAttention {
    if (const auto* latent = std::get_if<LatentAttentionSpec>(&layer.attention)) {
      return LatentAttentionBlock(*latent, place.layer, packer, activations);
    }
    if (const auto* delta = std::get_if<DeltaSpec>(&layer.attention)) {
      return DeltaBlock(*delta, place.layer, norm, packer, activations);
    }
    return AttentionBlock(std::get<AttentionSpec>(layer.attention), shape, place, packer,
                          activations);
  };
  return {norm, attention(), packer.norm(layer.after_attention),
          layer.after_attention ? activations.branch() : activations.residual,
          FeedForward(layer, packer, activations)};
}

Rotary pack_rotary(const ModelSpec& model, bool slides, Backend& backend) {
  return {backend.pack_floats(model.frequencies(slides)), model.rope_of(slides).amplitude};
}

// From token ids to the residual.
struct Entry {
  Entry(const ModelSpec& spec, const Packer& packer)
      : first_col(spec.token_embedding.cut.value_or(TensorCut{}).first_col),
        scale(spec.embedding_scale),
        tokens(spec.tied ? packer.head(spec.token_embedding, true)
                         : packer.embedding(spec.token_embedding)),
        positions(spec.position_embedding ? &packer.embedding(*spec.position_embedding) : nullptr) {
  }

  void forward(Backend& backend, const Matrix& residual) const {
    backend.embed(tokens, scale, positions, residual.columns(first_col, tokens.inputs));
    backend.share_columns(Rows::kTokens, residual);
  }

  int first_col;  // Of those that this rank writes.
  float scale;
  const Linear& tokens;
  const Linear* positions;
};

// From the residual of the outputs to their samples.
struct Exit {
  Exit(const ModelSpec& spec, const Packer& packer, Backend& backend, const Linear& weight)
      : first_col(spec.head.cut.value_or(TensorCut{}).first_row),
        cap(spec.logit_cap),
        norm(packer.norm(spec.final_norm)),
        head(weight),
        residual(backend.allocate(Rows::kOutputs, spec.shape.hidden, Role::kHidden)),
        normed(packer.input_for(
            head, backend.allocate(Rows::kOutputs, spec.shape.hidden, Role::kLinearInput),
            Writer::kNorm)),
        logits(backend.allocate(Rows::kOutputs, spec.shape.vocabulary, Role::kFloat32)) {}

  void forward(Backend& backend) const {
    backend.normalize(Rows::kOutputs, norm, residual, normed);
    backend.linear(Rows::kOutputs, head, normed, logits.columns(first_col, head.outputs));
    backend.share_columns(Rows::kOutputs, logits);
    if (cap != 0) backend.cap_logits(cap, logits);
    backend.sample(logits);
  }

  int first_col;  // Of the logits that this rank writes.
  float cap;
  Norm norm;
  const Linear& head;
  Matrix residual;
  Matrix normed;
  Matrix logits;
};

}  // namespace

struct Decoder::Packed {
  Packed(const ModelSpec& spec, const Packer& packer, Backend& device, Packed* target)
      : backend(device), activations(spec, device) {
    const std::optional<DraftHeadSpec>& draft = spec.draft_head;
    if (draft && draft->borrows_embedding) {
      entry.emplace(target->entry.value());
    } else if (spec.embeds) {
      entry.emplace(spec, packer);
    }
    if (draft) reads.emplace(spec, packer, device, activations);
    if (spec.rope) rotary = pack_rotary(spec, false, device);
    if (spec.sliding_rope) sliding_rotary = pack_rotary(spec, true, device);
    if (spec.layer_inputs) inputs.emplace(spec, packer, activations);
    for (const CachePlace place : cache_places(spec)) {
      layers.push_back(
          pack_layer(spec.layers[layers.size()], spec.shape, place, packer, activations));
    }
    if (!spec.samples) return;
    const auto head = [&]() -> const Linear& {
      if (draft && draft->borrows_head) return target->exit.value().head;
      return spec.tied && !spec.head_apart ? entry.value().tokens
                                           : packer.head(spec.head, spec.tied);
    };
    exit.emplace(spec, packer, device, head());
    if (reads) target->writes = &*reads;
  }

  Backend& backend;
  Activations activations;
  std::optional<Entry> entry;
  std::optional<Rotary> rotary;
  std::optional<Rotary> sliding_rotary;
  std::optional<LayerInputs> inputs;
  std::vector<Layer> layers;
  std::optional<Exit> exit;
  std::optional<DraftFeatures> reads;     // If it is a draft head.
  const DraftFeatures* writes = nullptr;  // If it has one.
};

Decoder::Decoder(const ModelSpec& spec, const Checkpoint& checkpoint, Backend& backend,
                 Conversion conversion, Decoder* target)
    : placements_(std::make_unique<Placements>()),
      packed_(std::make_unique<Packed>(spec, Packer(checkpoint, backend, conversion, *placements_),
                                       backend,
                                       target != nullptr ? target->packed_.get() : nullptr)) {}

Decoder::~Decoder() = default;

void Decoder::forward() const {
  const Packed& model = *packed_;
  const Activations& x = model.activations;
  Backend& backend = model.backend;

  model.entry ? model.entry->forward(backend, x.residual) : backend.take_over(x.residual);
  if (model.reads) model.reads->enter(backend, x.residual);
  if (model.rotary) backend.rotary_angles(*model.rotary, x.angles.value());
  if (model.sliding_rotary) backend.rotary_angles(*model.sliding_rotary, x.sliding_angles.value());
  if (model.inputs) model.inputs->enter(backend);

  // After the last attention, no row matters to another, unless a draft head reads them all. A
  // layer's own input would have to be gathered too.
  const bool ends_early =
      !model.inputs && !(model.writes != nullptr && model.writes->follow_final_norm());
  for (int index = 0; const Layer& layer : model.layers) {
    const auto attend = [&](const auto& block) {
      if (!model.reads || !model.reads->feed_attention()) {
        backend.normalize(Rows::kTokens, layer.attention_norm, x.residual, block.input());
      }
      if (model.writes != nullptr) model.writes->tap(backend, index, x.residual);
      block.forward(backend, layer.sum);
    };
    std::visit(attend, layer.attention);
    if (layer.after_attention.weight != nullptr) {
      backend.add_normalized(Rows::kTokens, layer.after_attention, layer.sum, nullptr, x.residual);
    }

    if (index + 1 < std::ssize(model.layers) || !model.exit || !ends_early) {
      layer.feed_forward.forward(backend, Rows::kTokens, x.residual);
    }
    if (model.inputs) model.inputs->add(backend, index);
    ++index;
  }
  if (!model.exit) return backend.send_on(x.residual);

  const Exit& exit = *model.exit;
  backend.gather(x.residual, exit.residual);
  if (model.writes != nullptr) model.writes->take(backend, exit.norm, x.residual);
  if (ends_early) model.layers.back().feed_forward.forward(backend, Rows::kOutputs, exit.residual);
  if (model.reads) model.reads->leave(backend, exit.norm, exit.residual);
  exit.forward(backend);
}

}  // namespace warploom
