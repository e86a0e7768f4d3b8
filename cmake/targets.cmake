find_package(Threads REQUIRED)

# Settings of all our C++. fmt and spdlog are compiled in, so the program needs no shared library.
# The compiler may not fuse a multiply and an add by itself: it would do so in one loop and not in
# another, and a row's bits would depend on its batch.
add_library(warploom_settings INTERFACE)
target_include_directories(warploom_settings INTERFACE "${PROJECT_SOURCE_DIR}/src")
target_compile_definitions(warploom_settings INTERFACE SPDLOG_FMT_EXTERNAL)
target_compile_options(warploom_settings INTERFACE
  -Wall -Wextra -Wshadow -Wno-missing-field-initializers -ffp-contract=off)
target_link_libraries(warploom_settings INTERFACE Threads::Threads)
if(WIN32)
  target_compile_definitions(warploom_settings INTERFACE _WIN32_WINNT=0x0A00 WIN32_LEAN_AND_MEAN)
endif()

# warploom_library(NAME SOURCES ... [USES folders]) defines the static library warploom_NAME.
function(warploom_library name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;USES")
  list(TRANSFORM arg_USES PREPEND warploom_)
  add_library(warploom_${name} STATIC ${arg_SOURCES})
  target_link_libraries(warploom_${name} PUBLIC warploom_settings ${arg_USES})
endfunction()

add_custom_target(warploom_tests)

# warploom_test(NAME SOURCES ... [USES folders]) defines the GoogleTest program NAME_test.
function(warploom_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;USES")
  list(TRANSFORM arg_USES PREPEND warploom_)
  add_executable(${name}_test ${arg_SOURCES})
  target_include_directories(${name}_test PRIVATE "${PROJECT_SOURCE_DIR}/tests")
  target_link_libraries(${name}_test PRIVATE ${arg_USES} GTest::gmock GTest::gtest_main)
  add_dependencies(warploom_tests ${name}_test)
  add_test(NAME ${name} COMMAND ${name}_test)
endfunction()
