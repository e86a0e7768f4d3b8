warploom_library(checkpoint
  SOURCES checkpoint.cpp hf_config.cpp json_file.cpp model_file.cpp noise.cpp safetensors.cpp
  USES backend)
