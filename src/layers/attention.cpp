#include "layers/attention.h"

#include <cmath>

namespace warploom {

AttentionBlock::AttentionBlock(const AttentionSpec& spec, const ModelShape& shape, int layer,
                               const Packer& packer, Activations& activations)
    : projection_(packer.stack(spec.qkv)),
      attention_{.layer = layer,
                 .scale = static_cast<float>(1 / std::sqrt(shape.head_dim)),
                 .window = spec.window,
                 .query_norm = packer.norm(spec.query_norm),
                 .key_norm = packer.norm(spec.key_norm),
                 .sinks = packer.floats(spec.sinks)},
      output_(packer.ending(spec.output)),
      normed_(packer.input_for(projection_, activations.attention_input, Writer::kNorm)),
      qkv_(activations.inner("qkv", Rows::kTokens, projection_.outputs, Role::kHidden)),
      attended_(packer.input_for(
          output_, activations.inner("attended", Rows::kTokens, output_.inputs, Role::kLinearInput),
          Writer::kAttention)) {}

void AttentionBlock::forward(Backend& backend, const Activations& activations) const {
  const Matrix* angles = activations.angles ? &*activations.angles : nullptr;
  backend.linear(Rows::kTokens, projection_, normed_, qkv_);
  backend.attention(attention_, qkv_, angles, attended_);
  backend.linear(Rows::kTokens, output_, attended_, activations.residual);
}

}  // namespace warploom
