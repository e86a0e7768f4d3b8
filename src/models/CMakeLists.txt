warploom_library(models
  SOURCES deepseek.cpp eagle3.cpp experts_layout.cpp families.cpp gemma.cpp gemma4.cpp gpt2.cpp
          gpt_oss.cpp llama.cpp llama_layout.cpp mistral.cpp mixtral.cpp model.cpp peft.cpp phi3.cpp
          quantization_config.cpp qwen2.cpp qwen3.cpp qwen3_moe.cpp qwen3_next.cpp random_weights.cpp
          rope_settings.cpp schema.cpp settings.cpp
          compression_plan.cpp quantize.cpp
  USES layers)
