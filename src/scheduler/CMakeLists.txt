warploom_library(scheduler SOURCES scheduler.cpp sequence.cpp token_filter.cpp USES cache)
