warploom_library(base SOURCES dtype.cpp log.cpp os.cpp random_id.cpp thread_pool.cpp)
target_link_libraries(warploom_base PUBLIC ${CMAKE_DL_LIBS})
if(fmt_VERSION MATCHES "^9\\.")
  target_sources(warploom_base PRIVATE fmt.cpp)
else()
  target_compile_definitions(warploom_settings INTERFACE FMT_HEADER_ONLY)
endif()
# Whole checkpoints pass through these loops, and GCC vectorizes them only at -O3.
set_source_files_properties(dtype.cpp PROPERTIES COMPILE_OPTIONS -O3)
