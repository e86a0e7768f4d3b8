#include "layers/attention.h"

#include <cmath>

namespace warploom {

AttentionBlock::AttentionBlock(const AttentionSpec& spec, const ModelShape& shape, CachePlace place,
                               const Packer& packer, Activations& activations)
    : projection_(packer.stack(spec.qkv)),
      attention_{.layer = place.layer,
                 .scale = spec.scale.value_or(1 / std::sqrt(shape.heads(spec.slides).head_dim)),
                 .window = spec.window,
                 .query_norm = packer.norm(spec.query_norm),
                 .key_norm = packer.norm(spec.key_norm),
                 .sinks = packer.floats(spec.sinks),
                 .score_cap = spec.score_cap,
                 .gated = spec.gated,
                 .stores = !spec.shares,
                 .frees = place.frees},
      output_(packer.ending(spec.output)),
      angles_(spec.slides ? activations.sliding_angles : activations.angles),
      normed_(packer.input_for(projection_, activations.attention_input, Writer::kNorm)),
      qkv_(activations.inner("qkv", Rows::kTokens, projection_.outputs, Role::kHidden)),
      attended_(packer.input_for(
          output_, activations.inner("attended", Rows::kTokens, output_.inputs, Role::kLinearInput),
          Writer::kAttention)) {
  if (!spec.norms_values) return;
  const int width = shape.heads(spec.slides).head_dim;
  attention_.value_norm = {Norm::Kind::kRms, attention_.key_norm.epsilon,
                           packer.constants(width, 1)};
}

void AttentionBlock::forward(Backend& backend, const Matrix& sum) const {
  backend.linear(Rows::kTokens, projection_, normed_, qkv_);
  backend.attention(attention_, qkv_, angles_ ? &*angles_ : nullptr, attended_);
  backend.linear(Rows::kTokens, output_, attended_, sum);
}

}  // namespace warploom
