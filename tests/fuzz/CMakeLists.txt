warploom_library(fuzz_targets
  SOURCES config.cpp reply.cpp request.cpp safetensors.cpp targets.cpp transfer.cpp USES server)
target_include_directories(warploom_fuzz_targets PUBLIC "${PROJECT_SOURCE_DIR}/tests")
set_source_files_properties(targets.cpp PROPERTIES
  COMPILE_DEFINITIONS TESTS_FOLDER="${PROJECT_SOURCE_DIR}/tests")

warploom_test(fuzz SOURCES cases_test.cpp USES fuzz_targets)

# Only the preset `fuzz` can link it.
add_executable(fuzzer EXCLUDE_FROM_ALL fuzzer.cpp)
target_link_libraries(fuzzer PRIVATE warploom_fuzz_targets)
target_link_options(fuzzer PRIVATE -fsanitize=fuzzer)
