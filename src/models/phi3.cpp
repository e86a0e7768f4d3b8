// Phi-3 and Phi-4: Llama with fused projections, LongRoPE, and perhaps only part of a head turned.
#include "models/families.h"
#include "models/llama_layout.h"
#include "models/settings.h"

namespace warploom {

ModelSpec phi3(const HfConfig& config) {
  ModelSpec model = llama_layout(config, {.vocabulary = 32'064,
                                          .max_positions = 4096,
                                          .hidden = 3072,
                                          .mlp_width = 8192,
                                          .epsilon = 1e-5,
                                          .rope_keys = {.partial = true, .long_rope = true}});
  check_rotary_width(config, model);
  if (config.has("sliding_window")) apply_sliding_window(config, {}, model);

  const ModelShape& shape = model.shape;
  const int qkv_width = (shape.query_heads + 2 * shape.kv_heads) * shape.head_dim;
  for (int i = 0; LayerSpec& layer : model.layers) {
    const WeightPath path = layer_path(i++);
    std::get<AttentionSpec>(layer.attention).qkv = {
        (path / "self_attn.qkv_proj").projection(qkv_width, shape.hidden, false)};
    const TensorSpec halves = (path / "mlp.gate_up_proj").matrix(2 * shape.mlp_width, shape.hidden);
    MlpSpec& mlp = layer.mlp.value();
    mlp.gate = {halves.with_rows({0, shape.mlp_width})};
    mlp.up = {halves.with_rows({shape.mlp_width, shape.mlp_width})};
  }
  return model;
}

}  // namespace warploom
