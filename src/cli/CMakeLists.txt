add_executable(warploom batch.cpp batch_files.cpp bench.cpp bench_serve.cpp http_client.cpp
  inspect.cpp
  main.cpp options.cpp quantize.cpp role_flags.cpp run.cpp serve.cpp terminal_reply.cpp tgi_flags.cpp)
target_link_libraries(warploom PRIVATE warploom_server Boost::headers)
set_source_files_properties(main.cpp PROPERTIES
  COMPILE_DEFINITIONS WARPLOOM_VERSION="${PROJECT_VERSION}")
if(WIN32)
  target_sources(warploom PRIVATE windows.rc)
  set_source_files_properties(windows.rc PROPERTIES
    OBJECT_DEPENDS "${CMAKE_CURRENT_SOURCE_DIR}/windows.manifest")
endif()
