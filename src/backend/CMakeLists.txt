warploom_library(backend SOURCES parallel.cpp USES comm)
