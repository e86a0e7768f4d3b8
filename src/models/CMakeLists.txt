warploom_library(models
  SOURCES gpt2.cpp llama.cpp llama_layout.cpp mistral.cpp model.cpp quantization_config.cpp
          qwen2.cpp qwen3.cpp settings.cpp
  USES layers)
