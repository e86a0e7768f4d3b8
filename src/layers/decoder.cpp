#include "layers/decoder.h"

#include <optional>
#include <variant>
#include <vector>

#include "layers/attention.h"
#include "layers/draft_head.h"
#include "layers/feed_forward.h"
#include "layers/latent_attention.h"
#include "layers/model_spec.h"

namespace warploom {
namespace {

using AnyAttention = std::variant<AttentionBlock, LatentAttentionBlock>;

struct Layer {
  Norm attention_norm;
  AnyAttention attention;
  FeedForward feed_forward;
};

AnyAttention pack_attention(const LayerSpec& layer, const ModelShape& shape, int index,
                            const Packer& packer, Activations& activations) {
  if (const auto* latent = std::get_if<LatentAttentionSpec>(&layer.attention)) {
    return LatentAttentionBlock(*latent, index, packer, activations);
  }
  return AttentionBlock(std::get<AttentionSpec>(layer.attention), shape, index, packer,
                        activations);
}

// From token ids to the residual.
struct Entry {
  Entry(const ModelSpec& spec, const Packer& packer)
      : first_col(spec.token_embedding.cut.value_or(TensorCut{}).first_col),
        tokens(spec.tied ? packer.head(spec.token_embedding, true)
                         : packer.embedding(spec.token_embedding)),
        positions(spec.position_embedding ? &packer.embedding(*spec.position_embedding) : nullptr) {
  }

  void forward(Backend& backend, const Matrix& residual) const {
    backend.embed(tokens, positions, residual.columns(first_col, tokens.inputs));
    backend.share_columns(Rows::kTokens, residual);
  }

  int first_col;  // Of those that this rank writes.
  const Linear& tokens;
  const Linear* positions;
};

// From the residual of the outputs to their samples.
struct Exit {
  Exit(const ModelSpec& spec, const Packer& packer, Backend& backend, const Linear& weight)
      : first_col(spec.head.cut.value_or(TensorCut{}).first_row),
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
    backend.sample(logits);
  }

  int first_col;  // Of the logits that this rank writes.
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
    if (spec.rope) {
      rotary = {device.pack_floats(rope_frequencies(*spec.rope, spec.shape.rotary_dim())),
                spec.rope->amplitude};
    }
    for (const LayerSpec& layer : spec.layers) {
      const auto index = static_cast<int>(layers.size());
      layers.push_back({packer.norm(layer.attention_norm),
                        pack_attention(layer, spec.shape, index, packer, activations),
                        FeedForward(layer, packer, activations)});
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
  Rotary rotary;
  std::vector<Layer> layers;
  std::optional<Exit> exit;
  std::optional<DraftFeatures> reads;     // If it is a draft head.
  const DraftFeatures* writes = nullptr;  // If it has one.
};

Decoder::Decoder(const ModelSpec& spec, const Checkpoint& checkpoint, Backend& backend,
                 Quantization quantization, Decoder* target)
    : placements_(std::make_unique<Placements>()),
      packed_(
          std::make_unique<Packed>(spec, Packer(checkpoint, backend, quantization, *placements_),
                                   backend, target != nullptr ? target->packed_.get() : nullptr)) {}

Decoder::~Decoder() = default;

void Decoder::forward() const {
  const Packed& model = *packed_;
  const Activations& x = model.activations;
  Backend& backend = model.backend;

  model.entry ? model.entry->forward(backend, x.residual) : backend.take_over(x.residual);
  if (model.reads) model.reads->enter(backend, x.residual);
  if (x.angles) backend.rotary_angles(model.rotary, *x.angles);

  // After the last attention, no row matters to another, unless a draft head reads them all.
  const bool ends_early = !(model.writes != nullptr && model.writes->follow_final_norm());
  for (int index = 0; const Layer& layer : model.layers) {
    const auto attend = [&](const auto& block) {
      if (!model.reads || !model.reads->feed_attention()) {
        backend.normalize(Rows::kTokens, layer.attention_norm, x.residual, block.input());
      }
      if (model.writes != nullptr) model.writes->tap(backend, index, x.residual);
      block.forward(backend, x);
    };
    std::visit(attend, layer.attention);

    if (++index < std::ssize(model.layers) || !model.exit || !ends_early) {
      layer.feed_forward.forward(backend, Rows::kTokens, x.residual);
    }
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
