warploom_library(backend SOURCES cache_port.cpp parallel.cpp sources.cpp whole_cache.cpp USES comm)
