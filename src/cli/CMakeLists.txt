add_executable(warploom batch.cpp batch_files.cpp bench.cpp
  main.cpp options.cpp run.cpp serve.cpp terminal_reply.cpp tgi_flags.cpp)
target_link_libraries(warploom PRIVATE warploom_server)
set_source_files_properties(main.cpp PROPERTIES
  COMPILE_DEFINITIONS WARPLOOM_VERSION="${PROJECT_VERSION}")
