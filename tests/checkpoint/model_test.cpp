#include "models/model.h"

#include <array>

#include "checkpoint/folder.h"
#include "models/families.h"

namespace warploom {
namespace {

class OpenModel : public FolderTest {
 protected:
  void write_config(const std::string& type, const std::string& settings) const {
    write("config.json", fmt::format(R"({{"model_type": "{}", {}}})", type, settings));
  }

  ModelInfo info(const std::string& type, const std::string& settings) const {
    write_config(type, settings);
    return Model(folder(), /*random_weights=*/true).info();
  }
};

TEST_F(OpenModel, CountsThePublishedParametersFromTheConfigAlone) {
  const ModelInfo llama = info("llama", R"("vocab_size": 128256, "intermediate_size": 14336,
      "num_key_value_heads": 8, "torch_dtype": "bfloat16")");
  EXPECT_EQ(llama.parameters, 8'030'261'248);  // Llama-3.1-8B
  EXPECT_EQ(llama.stored_dtype, DType::kBFloat16);
  EXPECT_EQ(llama.cache.page_bytes(DType::kBFloat16), 8 << 20);
  EXPECT_EQ(info("mistral", R"("head_dim": null)").parameters, 7'241'732'096);
  EXPECT_EQ(info("gpt2", R"("n_inner": null)").parameters, 124'439'808);
}

TEST_F(OpenModel, TakesEachFamilysOwnDefaults) {
  const std::string sizes = R"("hidden_size": 1024, "num_attention_heads": 32)";
  EXPECT_EQ(info("qwen2", sizes).cache.layers[0].head_dim, 32);
  EXPECT_EQ(info("qwen3", sizes).cache.layers[0].head_dim, 128);
  EXPECT_EQ(info("mistral", sizes).cache.layers[0].kv_heads, 8);
  const ModelSpec spec = mistral(HfConfig(folder() / "config.json"));
  EXPECT_EQ(std::get<AttentionSpec>(spec.layers[0].attention).window, 4096);
  EXPECT_EQ(info("mistral", R"("num_key_value_heads": null)").cache.layers[0].kv_heads, 32);
  EXPECT_EQ(info("llama", R"("dtype": "float16", "torch_dtype": "bfloat16")").stored_dtype,
            DType::kFloat16);
}

TEST_F(OpenModel, YarnAddedByHandExtendsTheContextAndKeepsTheBase) {
  const std::string settings = R"("rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
      "rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768})";
  EXPECT_EQ(info("qwen2", settings).max_positions, 131'072);
  EXPECT_EQ(qwen2(HfConfig(folder() / "config.json")).rope.value_or(RopeSpec{}).theta, 1e6);
}

TEST_F(OpenModel, UnitesEndTokensAndReadsSamplingDefaults) {
  write("generation_config.json",
        R"({"eos_token_id": [9, 2, -1, 32000], "temperature": 0.5, "top_k": 20, "top_p": null})");
  const ModelInfo model = info("llama", R"("eos_token_id": [2, 5])");
  EXPECT_EQ(model.end_tokens, (std::vector{2, 5, 9}));
  EXPECT_EQ(model.default_sampling.temperature, 0.5F);
  EXPECT_EQ(model.default_sampling.top_k, 20);
  EXPECT_EQ(model.default_sampling.top_p, 1);

  write("generation_config.json", R"({"top_p": 7})");
  EXPECT_TRUE(refused([&] { Model(folder(), true); }, {"generation_config.json: top_p is 7"}));
}

TEST_F(OpenModel, RefusesByNameWhatWeWouldComputeWrongly) {
  const std::vector<std::array<const char*, 3>> cases = {
      {"bert", R"("a": 1)",
       R"(model_type is "bert"; choose a model of a supported type: deepseek_v2, )"},
      {"llama", R"("quantization_config": {"quant_method": "hqq"})", "quant_method is"},
      {"llama", R"("rope_scaling": {"type": "dynamic"})", R"(rope_scaling.type is "dynamic")"},
      {"llama", R"("rope_parameters": {"rope_type": "longrope"})", "rope_parameters.rope_type is"},
      {"llama", R"("rope_parameters": {"full_attention": {"a": 1}})", "full_attention is"},
      {"llama", R"("rope_scaling": {"type": "linear"})", "rope_scaling.factor is missing"},
      {"llama", R"("rope_scaling": {"factor": 8})", "rope_scaling.rope_type is missing"},
      {"llama", R"("partial_rotary_factor": 0.5)", "partial_rotary_factor is 0.5"},
      {"llama", R"("rope_parameters": {"partial_rotary_factor": 0.5})", "partial_rotary_factor"},
      {"llama", R"("rope_interleaved": true)", "rope_interleaved is true"},
      {"llama", R"("hidden_act": "gelu")", R"(hidden_act is "gelu")"},
      {"llama", R"("is_causal": false)", "is_causal is false"},
      {"llama", R"("num_key_value_heads": 5)", "num_key_value_heads is 5"},
      {"llama", R"("head_dim": 63)", "head_dim is 63"},
      {"llama", R"("hidden_size": 8)", "head_dim is missing"},
      {"mistral", R"("sliding_window": 0)", "sliding_window is 0"},
      {"qwen2", R"("layer_types": ["full_attention"])", "each of the 32 layers"},
      {"qwen3", R"("num_hidden_layers": 1, "layer_types": ["linear_attention"])", "layer_types is"},
      {"qwen3", R"("num_hidden_layers": 1, "layer_types": ["sliding_attention"])",
       "use_sliding_window is missing"},
      {"gpt2", R"("scale_attn_weights": false)", "scale_attn_weights is false"},
      {"gpt2", R"("scale_attn_by_inverse_layer_idx": true)", "inverse_layer_idx is true"},
      {"gpt2", R"("add_cross_attention": true)", "add_cross_attention is true"},
      {"gpt2", R"("activation_function": "relu")", "activation_function is"},
      {"gpt2", R"("n_head": 7)", "n_head is 7"},
      {"gpt2", R"("n_embd": 66, "n_head": 2)", "n_head is 2; only even head sizes"},
  };
  for (const auto& row : cases) {
    EXPECT_TRUE(refused([&] { info(row[0], row[1]); }, {"config.json: ", row[2]})) << row[1];
  }
}

TEST_F(OpenModel, RefusesAbsurdSizes) {
  for (const std::string key :
       {"vocab_size", "max_position_embeddings", "num_hidden_layers", "hidden_size",
        "intermediate_size", "num_attention_heads", "num_key_value_heads", "head_dim"}) {
    for (const char* value : {"0", "-1", "2147483647", "1e300"}) {
      EXPECT_TRUE(refused([&] { info("llama", fmt::format(R"("{}": {})", key, value)); },
                          {key + " is ", "whole number from 1 to"}));
    }
  }
}

TEST_F(OpenModel, TiedWeightsCountOnceUnlessTheStoredCopiesDiffer) {
  write_config("llama", R"("vocab_size": 10, "hidden_size": 2, "intermediate_size": 2,
      "num_hidden_layers": 1, "num_attention_heads": 1, "tie_word_embeddings": true)");
  const auto parameters = [&](std::vector<TestTensor> tensors) {
    for (const char* name : {"self_attn.q", "self_attn.k", "self_attn.v", "self_attn.o", "mlp.gate",
                             "mlp.up", "mlp.down"}) {
      tensors.push_back({fmt::format("model.layers.0.{}_proj.weight", name), {2, 2}});
    }
    for (const char* name : {"layers.0.input_layer", "layers.0.post_attention_layer", ""}) {
      tensors.push_back({fmt::format("model.{}norm.weight", name), {2}});
    }
    tensors.push_back({"model.layers.0.self_attn.rotary_emb.inv_freq", {1}});
    write("model.safetensors", safetensors_bytes(tensors));
    return Model(folder(), /*random_weights=*/false).info().parameters;
  };
  const TestTensor embedding{"model.embed_tokens.weight", {10, 2}};
  const TestTensor head{"lm_head.weight", {10, 2}};
  EXPECT_EQ(parameters({embedding}), 54);
  EXPECT_EQ(parameters({head}), 54);
  EXPECT_EQ(parameters({embedding, head}), 54);
  EXPECT_EQ(parameters({embedding, {"lm_head.weight", {10, 2}, 1}}), 74);
  EXPECT_TRUE(refused([&] { parameters({}); }, {"lack model.embed_tokens.weight"}));
}

TEST_F(OpenModel, SaysWhenAFolderHoldsNoModel) {
  const auto opening = [&] { Model(folder(), false); };
  EXPECT_TRUE(refused(opening, {"config.json is missing"}));
  write("adapter_config.json", "{}");
  EXPECT_TRUE(refused(opening, {"holds an adapter", "merge"}));
}

}  // namespace
}  // namespace warploom
