warploom_library(models
  SOURCES deepseek.cpp eagle3.cpp experts_layout.cpp gpt2.cpp gpt_oss.cpp llama.cpp llama_layout.cpp
          mistral.cpp mixtral.cpp model.cpp peft.cpp quantization_config.cpp qwen2.cpp qwen3.cpp
          qwen3_moe.cpp random_weights.cpp schema.cpp settings.cpp
  USES layers)
