warploom_library(checkpoint
  SOURCES checkpoint.cpp compressed_matrix.cpp cut.cpp dense_weights.cpp float8_weights.cpp
          hf_config.cpp int4_layouts.cpp integer_matrix.cpp integer_weights.cpp json_file.cpp model_file.cpp
          mxfp4_weights.cpp noise.cpp rounding.cpp safetensors.cpp safetensors_writer.cpp
  USES backend)
set_source_files_properties(int4_layouts.cpp integer_matrix.cpp mxfp4_weights.cpp noise.cpp rounding.cpp
  PROPERTIES COMPILE_OPTIONS "${WARPLOOM_HOT_OPTIONS}")
