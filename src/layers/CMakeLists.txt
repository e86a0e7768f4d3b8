warploom_library(layers SOURCES blocks.cpp decoder.cpp model_spec.cpp rope.cpp USES checkpoint)
