string(TOLOWER "${CMAKE_SYSTEM_NAME}" os)
warploom_library(base
  SOURCES dtype.cpp log.cpp os_${os}.cpp process_${os}.cpp random_id.cpp thread_pool.cpp)
target_link_libraries(warploom_base PUBLIC ${CMAKE_DL_LIBS})
if(WIN32)
  # See widen_utf8.
  set(widen _ZNKSt7codecvtIwciE5do_inERiPKcS3_RS3_PwS5_RS5_)
  set_source_files_properties(os_windows.cpp PROPERTIES
    COMPILE_DEFINITIONS WARPLOOM_WIDEN="__wrap_${widen}")
  target_link_options(warploom_base INTERFACE LINKER:--wrap=${widen},--undefined=__wrap_${widen})
endif()
if(fmt_VERSION MATCHES "^9\\.")
  target_sources(warploom_base PRIVATE fmt.cpp)
else()
  target_compile_definitions(warploom_settings INTERFACE FMT_HEADER_ONLY)
endif()
# Whole checkpoints pass through these loops, and GCC vectorizes them only at -O3.
set_source_files_properties(dtype.cpp PROPERTIES COMPILE_OPTIONS -O3)
