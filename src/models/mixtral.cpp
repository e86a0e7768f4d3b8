// Mixtral: Mistral with routed experts in every layer, and no window unless the config has one.
#include "models/experts_layout.h"
#include "models/families.h"
#include "models/settings.h"

namespace warploom {

ModelSpec mixtral(const HfConfig& config) {
  ModelSpec model = llama_layout(config, {.vocabulary = 32'000,
                                          .max_positions = 131'072,
                                          .mlp_width = 14'336,
                                          .kv_heads = 8,
                                          .epsilon = 1e-5,
                                          .rope = {.theta = 1e6}});
  if (config.has("sliding_window")) apply_sliding_window(config, {}, model);

  ModelShape& shape = model.shape;
  shape.experts = read_experts_shape(config, "num_local_experts", "num_experts", 8, 2);
  const GatedMlp mlp{.width = shape.mlp_width,
                     .activation = read_activation(config, "hidden_act", "silu"),
                     .gate = "w1",
                     .up = "w3",
                     .down = "w2"};
  for (int i = 0; i < shape.layers; ++i) {
    model.layers[i].mlp.reset();
    model.layers[i].experts =
        separate_experts(layer_path(i) / "block_sparse_moe", shape, mlp, {.renormalize = true});
  }
  return model;
}

}  // namespace warploom
