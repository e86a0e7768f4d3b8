// Qwen3-MoE: Qwen3's attention, and routed experts in all or some of the layers.
#include "models/experts_layout.h"
#include "models/families.h"
#include "models/settings.h"

namespace warploom {

ModelSpec qwen3_moe(const HfConfig& config) {
  const bool attention_bias = config.get_bool("attention_bias", false);
  ModelSpec model = llama_layout(config, {.vocabulary = 151'936,
                                          .max_positions = 32'768,
                                          .layers = 24,
                                          .hidden = 2048,
                                          .mlp_width = 6144,
                                          .kv_heads = 4,
                                          .qkv_bias = attention_bias,
                                          .output_bias = attention_bias,
                                          .head_norms = true});
  // Unlike Qwen3, it slides in every layer, whatever `max_window_layers` says.
  if (config.get_bool("use_sliding_window", false)) apply_sliding_window(config, {}, model);

  const ExpertsShape experts =
      read_experts_shape(config, "num_experts", "num_local_experts", 128, 8);
  const GatedMlp mlp{.width = config.get_int("moe_intermediate_size", kMlpWidthRange, 768),
                     .activation = read_activation(config, "hidden_act", "silu")};
  const Routing routing{.renormalize = config.get_bool("norm_topk_prob", false)};
  for (const int i : qwen_sparse_layers(config, model.shape.layers)) {
    model.shape.experts = experts;
    model.layers[i].mlp.reset();
    model.layers[i].experts = separate_experts(layer_path(i) / "mlp", model.shape, mlp, routing);
  }
  return model;
}

}  // namespace warploom
