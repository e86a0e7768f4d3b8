warploom_library(checkpoint
  SOURCES checkpoint.cpp cut.cpp float8_weights.cpp hf_config.cpp json_file.cpp model_file.cpp
          mxfp4_weights.cpp noise.cpp safetensors.cpp
  USES backend)
set_source_files_properties(mxfp4_weights.cpp noise.cpp
  PROPERTIES COMPILE_OPTIONS "${WARPLOOM_HOT_OPTIONS}")
