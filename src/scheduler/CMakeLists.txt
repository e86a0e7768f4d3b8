warploom_library(scheduler SOURCES scheduler.cpp sequence.cpp USES cache)
