warploom_library(base SOURCES dtype.cpp log.cpp os.cpp thread_pool.cpp)
target_link_libraries(warploom_base PUBLIC ${CMAKE_DL_LIBS})
# Whole checkpoints pass through these loops, and GCC vectorizes them only at -O3.
set_source_files_properties(dtype.cpp PROPERTIES COMPILE_OPTIONS -O3)
