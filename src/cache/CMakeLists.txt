warploom_library(cache SOURCES id_pool.cpp page_pool.cpp prefix_tree.cpp state_pool.cpp USES backend)
target_compile_options(warploom_cache PRIVATE ${WARPLOOM_HOT_OPTIONS})
