warploom_library(scheduler SOURCES page_forecast.cpp scheduler.cpp sequence.cpp token_filter.cpp USES cache)
