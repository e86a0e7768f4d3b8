warploom_library(cuda SOURCES no_cuda.cpp USES backend)
