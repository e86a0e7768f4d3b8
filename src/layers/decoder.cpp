#include "layers/decoder.h"

#include <vector>

#include "layers/blocks.h"
#include "layers/model_spec.h"

namespace warploom {
namespace {

struct Layer {
  Norm attention_norm;
  AttentionBlock attention;
  Norm mlp_norm;
  MlpBlock mlp;
};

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
      rotary = {device.pack_floats(rope_frequencies(*spec.rope, spec.shape.head_dim)),
                spec.rope->amplitude};
    }
    for (const LayerSpec& layer : spec.layers) {
      const auto index = static_cast<int>(layers.size());
      layers.push_back({packer.norm(layer.attention_norm),
                        AttentionBlock(layer.attention, spec.shape, index, packer, activations),
                        packer.norm(layer.mlp_norm), MlpBlock(layer.mlp, packer, activations)});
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
    backend.normalize(Rows::kTokens, layer.attention_norm, x.residual, layer.attention.input());
    layer.attention.forward(backend, x);

    // After the last attention, no row matters to another.
    const bool is_last = &layer == &model.layers.back();
    if (is_last) backend.gather(x.residual, model.gathered);
    const Rows rows = is_last ? Rows::kOutputs : Rows::kTokens;
    const Matrix& residual = is_last ? model.gathered : x.residual;
    backend.normalize(rows, layer.mlp_norm, residual, layer.mlp.input());
    layer.mlp.forward(backend, rows, residual);
  }

  backend.normalize(Rows::kOutputs, model.final_norm, model.gathered, model.final_hidden);
  backend.linear(Rows::kOutputs, *model.head, model.final_hidden, model.logits);
  backend.sample(model.logits);
}

}  // namespace warploom
