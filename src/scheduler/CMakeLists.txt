warploom_library(scheduler SOURCES handover.cpp page_forecast.cpp replicas.cpp scheduler.cpp sequence.cpp token_filter.cpp USES cache)
