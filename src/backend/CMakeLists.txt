warploom_library(backend SOURCES cache_port.cpp parallel.cpp whole_cache.cpp USES comm)
