#include "layers/decoder.h"

#include <variant>
#include <vector>

#include "layers/attention.h"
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

}  // namespace

struct Decoder::Packed {
  Packed(const ModelSpec& spec, const Packer& packer, Backend& device)
      : backend(device),
        activations(spec, device),
        gathered(device.allocate(Rows::kOutputs, spec.shape.hidden, Role::kHidden)),
        final_hidden(device.allocate(Rows::kOutputs, spec.shape.hidden, Role::kLinearInput)),
        logits(device.allocate(Rows::kOutputs, spec.shape.vocabulary, Role::kFloat32)),
        tokens(spec.tied ? packer.head(spec.token_embedding, true)
                         : packer.embedding(spec.token_embedding)) {
    if (spec.position_embedding) positions = &packer.embedding(*spec.position_embedding);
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
    final_norm = packer.norm(spec.final_norm);
    head = spec.tied ? &tokens : &packer.head(spec.head, false);
    final_hidden = packer.input_for(*head, final_hidden, Writer::kNorm);
  }

  Backend& backend;
  Activations activations;
  Matrix gathered;  // The residual of the outputs.
  Matrix final_hidden;
  Matrix logits;

  const Linear& tokens;
  const Linear* positions = nullptr;
  Rotary rotary;
  std::vector<Layer> layers;
  Norm final_norm;
  const Linear* head = nullptr;
};

Decoder::Decoder(const ModelSpec& spec, const Checkpoint& checkpoint, Backend& backend,
                 Quantization quantization)
    : packed_(std::make_unique<Packed>(spec, Packer(checkpoint, backend, quantization), backend)) {}

Decoder::~Decoder() = default;

void Decoder::forward() const {
  const Packed& model = *packed_;
  const Activations& x = model.activations;
  Backend& backend = model.backend;

  backend.embed(model.tokens, model.positions, x.residual);
  if (x.angles) backend.rotary_angles(model.rotary, *x.angles);

  for (const Layer& layer : model.layers) {
    const auto attend = [&](const auto& block) {
      backend.normalize(Rows::kTokens, layer.attention_norm, x.residual, block.input());
      block.forward(backend, x);
    };
    std::visit(attend, layer.attention);

    // After the last attention, no row matters to another.
    const bool is_last = &layer == &model.layers.back();
    if (is_last) backend.gather(x.residual, model.gathered);
    layer.feed_forward.forward(backend, is_last ? Rows::kOutputs : Rows::kTokens,
                               is_last ? model.gathered : x.residual);
  }

  backend.normalize(Rows::kOutputs, model.final_norm, model.gathered, model.final_hidden);
  backend.linear(Rows::kOutputs, *model.head, model.final_hidden, model.logits);
  backend.sample(model.logits);
}

}  // namespace warploom
