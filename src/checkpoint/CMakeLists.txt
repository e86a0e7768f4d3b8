warploom_library(checkpoint
  SOURCES checkpoint.cpp float8_weights.cpp hf_config.cpp json_file.cpp model_file.cpp noise.cpp
          safetensors.cpp
  USES backend)
set_source_files_properties(noise.cpp PROPERTIES COMPILE_OPTIONS "${WARPLOOM_HOT_OPTIONS}")
