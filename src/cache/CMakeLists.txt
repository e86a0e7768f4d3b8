warploom_library(cache SOURCES page_pool.cpp prefix_tree.cpp USES backend)
target_compile_options(warploom_cache PRIVATE ${WARPLOOM_HOT_OPTIONS})
