warploom_library(cache SOURCES page_pool.cpp prefix_tree.cpp USES backend)
