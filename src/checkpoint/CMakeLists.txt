warploom_library(checkpoint SOURCES json_file.cpp model_file.cpp USES backend)
