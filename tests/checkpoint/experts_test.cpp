// The configs of the families with experts.
#include <array>

#include "checkpoint/folder.h"
#include "models/families.h"
#include "models/model.h"

namespace warploom {
namespace {

class ExpertsConfig : public FolderTest {
 protected:
  HfConfig config(const std::string& type, const std::string& settings) const {
    return HfConfig(
        write("config.json", fmt::format(R"({{"model_type": "{}", {}}})", type, settings)));
  }

  ModelInfo info(const std::string& type, const std::string& settings) const {
    config(type, settings);
    return Model(folder(), /*random_weights=*/true).info();
  }
};

TEST_F(ExpertsConfig, Qwen3With30BillionParameters) {
  const ModelInfo model = info("qwen3_moe", R"("attention_bias": false, "decoder_sparse_step": 1,
      "head_dim": 128, "hidden_act": "silu", "hidden_size": 2048, "intermediate_size": 6144,
      "max_position_embeddings": 40960, "max_window_layers": 48, "mlp_only_layers": [],
      "moe_intermediate_size": 768, "norm_topk_prob": true, "num_attention_heads": 32,
      "num_experts": 128, "num_experts_per_tok": 8, "num_hidden_layers": 48,
      "num_key_value_heads": 4, "output_router_logits": false, "rms_norm_eps": 1e-06,
      "rope_scaling": null, "rope_theta": 1000000.0, "router_aux_loss_coef": 0.001,
      "sliding_window": null, "tie_word_embeddings": false, "torch_dtype": "bfloat16",
      "use_sliding_window": false, "vocab_size": 151936)");
  EXPECT_EQ(model.parameters, 30'532'122'624);
  EXPECT_EQ(model.experts.experts, 128);
  EXPECT_EQ(model.experts.top_k, 8);
}

TEST_F(ExpertsConfig, Mixtral8x7B) {
  const ModelInfo model = info("mixtral", R"("hidden_act": "silu", "hidden_size": 4096,
      "intermediate_size": 14336, "max_position_embeddings": 32768, "num_attention_heads": 32,
      "num_experts_per_tok": 2, "num_hidden_layers": 32, "num_key_value_heads": 8,
      "num_local_experts": 8, "rms_norm_eps": 1e-05, "rope_theta": 1000000.0,
      "router_aux_loss_coef": 0.02, "sliding_window": null, "torch_dtype": "bfloat16",
      "vocab_size": 32000)");
  EXPECT_EQ(model.parameters, 46'702'792'704);
}

TEST_F(ExpertsConfig, DeepSeekV2Lite) {
  const std::string settings = R"("attention_bias": false, "aux_loss_alpha": 0.001,
      "auto_map": {"AutoConfig": "configuration_deepseek.DeepseekV2Config"},
      "first_k_dense_replace": 1, "hidden_size": 2048, "intermediate_size": 10944,
      "kv_lora_rank": 512, "max_position_embeddings": 163840, "moe_intermediate_size": 1408,
      "moe_layer_freq": 1, "n_group": 1, "n_routed_experts": 64, "n_shared_experts": 2,
      "norm_topk_prob": false, "num_attention_heads": 16, "num_experts_per_tok": 6,
      "num_hidden_layers": 27, "num_key_value_heads": 16, "pretraining_tp": 1, "q_lora_rank": null,
      "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "rms_norm_eps": 1e-06,
      "rope_scaling": {"beta_fast": 32, "beta_slow": 1, "factor": 40, "mscale": 0.707,
          "mscale_all_dim": 0.707, "original_max_position_embeddings": 4096, "type": "yarn"},
      "rope_theta": 10000, "routed_scaling_factor": 1.0, "scoring_func": "softmax", "seq_aux": true,
      "topk_group": 1, "topk_method": "greedy", "torch_dtype": "bfloat16", "v_head_dim": 128,
      "vocab_size": 102400)";
  const ModelInfo model = info("deepseek_v2", settings);
  EXPECT_EQ(model.parameters, 15'706'484'224);
  EXPECT_EQ(model.max_positions, 163'840);
  EXPECT_EQ(model.cache.page_bytes(DType::kBFloat16), 27 * 576 * 2 * kPageTokens);
  const ModelSpec spec = deepseek_v2(config("deepseek_v2", settings));
  EXPECT_NEAR(std::get<LatentAttentionSpec>(spec.layers[0].attention).scale, 0.1147214, 1e-7);
}

TEST_F(ExpertsConfig, DeepSeekV3) {
  const ModelInfo model = info("deepseek_v3", R"("ep_size": 1, "first_k_dense_replace": 3,
      "hidden_size": 7168, "intermediate_size": 18432, "kv_lora_rank": 512,
      "max_position_embeddings": 163840, "moe_intermediate_size": 2048, "moe_layer_freq": 1,
      "n_group": 8, "n_routed_experts": 256, "n_shared_experts": 1, "norm_topk_prob": true,
      "num_attention_heads": 128, "num_experts_per_tok": 8, "num_hidden_layers": 61,
      "num_key_value_heads": 128, "num_nextn_predict_layers": 1, "q_lora_rank": 1536,
      "qk_nope_head_dim": 128, "qk_rope_head_dim": 64,
      "quantization_config": {"activation_scheme": "dynamic", "fmt": "e4m3", "quant_method": "fp8",
          "weight_block_size": [128, 128]},
      "rope_scaling": {"beta_fast": 32, "beta_slow": 1, "factor": 40, "mscale": 1.0,
          "mscale_all_dim": 1.0, "original_max_position_embeddings": 4096, "type": "yarn"},
      "rope_theta": 10000, "routed_scaling_factor": 2.5, "scoring_func": "sigmoid", "topk_group": 4,
      "topk_method": "noaux_tc", "torch_dtype": "bfloat16", "v_head_dim": 128,
      "vocab_size": 129280)");
  EXPECT_EQ(model.parameters, 671'026'419'200);
  EXPECT_EQ(model.float8_parameters, model.layer_parameters);
}

TEST_F(ExpertsConfig, GptOssWith20BillionParameters) {
  const ModelInfo model = info("gpt_oss", R"("attention_bias": true, "experts_per_token": 4,
      "head_dim": 64, "hidden_act": "silu", "hidden_size": 2880, "initial_context_length": 4096,
      "intermediate_size": 2880, "max_position_embeddings": 131072, "num_attention_heads": 64,
      "num_experts_per_tok": 4, "num_hidden_layers": 24, "num_key_value_heads": 8,
      "num_local_experts": 32,
      "quantization_config": {"quant_method": "mxfp4", "modules_to_not_convert": [
          "model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]},
      "rope_scaling": {"beta_fast": 32.0, "beta_slow": 1.0, "factor": 32.0,
          "original_max_position_embeddings": 4096, "rope_type": "yarn", "truncate": false},
      "rope_theta": 150000, "sliding_window": 128, "swiglu_limit": 7.0, "vocab_size": 201088)");
  EXPECT_EQ(model.parameters, 20'914'757'184);
  EXPECT_EQ(model.mxfp4_parameters, size_t{24} * 32 * 3 * 2880 * 2880);
  EXPECT_EQ(model.stored_dtype, DType::kBFloat16);  // The config names none.
}

TEST_F(ExpertsConfig, DeepSeeksOwnKeysChooseTheLayers) {
  const ModelSpec spec = deepseek_v3(config("deepseek_v3", R"("num_hidden_layers": 5,
      "first_k_dense_replace": 1, "moe_layer_freq": 2, "n_shared_experts": null,
      "num_nextn_predict_layers": 2)"));
  for (int i = 0; i < 5; ++i) {
    EXPECT_EQ(spec.layers[i].experts.has_value(), i == 2 || i == 4);
    EXPECT_NE(spec.layers[i].mlp.has_value(), spec.layers[i].experts.has_value());
  }
  EXPECT_EQ(spec.naming.ignored_prefixes,
            (std::vector<std::string>{"model.layers.5.", "model.layers.6."}));
  EXPECT_EQ(info("deepseek_v3", R"("num_hidden_layers": 3)").experts.experts, 0);
}

TEST_F(ExpertsConfig, RefusesByNameWhatWeCannotCompute) {
  const std::vector<std::array<const char*, 3>> cases = {
      {"qwen3_moe", R"("num_experts": 513)", "num_experts is 513; set it to a whole number from 1"},
      {"qwen3_moe", R"("num_local_experts": 0)", "num_local_experts is 0"},
      {"qwen3_moe", R"("num_experts_per_tok": 33)", "from 1 to 32"},
      {"qwen3_moe", R"("decoder_sparse_step": 0)", "decoder_sparse_step is 0"},
      {"qwen3_moe", R"("quantization_config": {"quant_method": "mxfp4"})", "quant_method is"},
      {"mixtral", R"("num_experts_per_tok": 9)", "num_experts_per_tok is 9"},
      {"deepseek_v2", R"("a": 1)", "num_experts_per_tok is missing"},
      {"deepseek_v2", R"("scoring_func": "sigmoid")", R"(scoring_func is "sigmoid")"},
      {"deepseek_v2", R"("num_experts_per_tok": 6, "topk_method": "noaux_tc")", "topk_method is"},
      {"deepseek_v3", R"("topk_method": "greedy")", R"(topk_method is "greedy")"},
      {"deepseek_v3", R"("scoring_func": "softmax")", "scoring_func is"},
      {"deepseek_v3", R"("rope_interleave": false)", "rope_interleave is false"},
      {"deepseek_v3", R"("rope_interleave": null)", "rope_interleave is null"},
      {"deepseek_v3", R"("n_group": 64)", "n_group is 64; set it to a whole number from 1 to 32"},
      {"deepseek_v3", R"("n_group": 7)", "n_group is 7; it must divide the 256 experts"},
      {"deepseek_v3", R"("n_routed_experts": 8)", "groups of 2 or more"},
      {"deepseek_v3", R"("topk_group": 9)", "topk_group is 9"},
      {"deepseek_v3", R"("n_routed_experts": 16, "topk_group": 3)", "topk_group is 3; raise it"},
      {"deepseek_v3", R"("qk_rope_head_dim": 63)", "qk_rope_head_dim is 63"},
      {"deepseek_v3", R"("n_shared_experts": 2000000)", "n_shared_experts is 2000000"},
      {"deepseek_v3", R"("moe_layer_freq": [0, 1])", "moe_layer_freq is [0,1]"},
      {"gpt_oss", R"("swiglu_limit": 10)", "swiglu_limit is 10; only 7"},
      {"gpt_oss", R"("hidden_size": 80, "quantization_config": {"quant_method": "mxfp4"})",
       "multiples of 32"},
  };
  for (const auto& row : cases) {
    EXPECT_TRUE(refused([&] { info(row[0], row[1]); }, {"config.json", row[2]})) << row[1];
  }
}

}  // namespace
}  // namespace warploom
