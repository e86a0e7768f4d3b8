#include "layers/latent_attention.h"

#include <array>

#include "base/error.h"

namespace warploom {

LatentAttentionBlock::LatentAttentionBlock(const LatentAttentionSpec& spec, int layer,
                                           const Packer& packer, Activations& activations)
    : projection_(packer.stack(std::array{spec.latent, spec.query})),
      attention_{.layer = layer,
                 .scale = spec.scale,
                 .latent_norm = packer.norm(spec.latent_norm),
                 .expansion = &packer.expansion(spec.expansion)},
      output_(packer.ending(spec.output)),
      normed_(packer.input_for(projection_, activations.normed, Writer::kNorm)),
      projected_(activations.inner("projected", Rows::kTokens, projection_.outputs, Role::kHidden)),
      latents_(projected_.columns(0, spec.latent.weight.rows)),
      queries_(projected_.columns(latents_.cols, spec.query.weight.rows)),
      attended_(packer.input_for(
          output_, activations.inner("attended", Rows::kTokens, output_.inputs, Role::kLinearInput),
          Writer::kAttention)) {
  if (!activations.angles) throw Error("latent attention needs RoPE");
  angles_ = *activations.angles;
  if (!spec.query_expansion) return;

  const Linear& second = packer.stack({&spec.query_expansion->projection, 1});
  const Matrix normed =
      activations.inner("low-rank queries", Rows::kTokens, second.inputs, Role::kLinearInput);
  query_expansion_.emplace(QueryExpansion{packer.norm(spec.query_expansion->norm), second, queries_,
                                          packer.input_for(second, normed, Writer::kNorm)});
  queries_ = activations.inner("queries", Rows::kTokens, second.outputs, Role::kHidden);
}

void LatentAttentionBlock::forward(Backend& backend, const Matrix& sum) const {
  backend.linear(Rows::kTokens, projection_, normed_, projected_);
  if (query_expansion_) {
    const auto& [norm, projection, input, normed] = *query_expansion_;
    backend.normalize(Rows::kTokens, norm, input, normed);
    backend.linear(Rows::kTokens, projection, normed, queries_);
  }
  backend.latent_attention(attention_, queries_, latents_, angles_, attended_);
  backend.linear(Rows::kTokens, output_, attended_, sum);
}

}  // namespace warploom
