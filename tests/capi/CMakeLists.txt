warploom_test(capi SOURCES capi_test.cpp USES shared)
target_compile_definitions(capi_test PRIVATE TEXT_DATA="${PROJECT_SOURCE_DIR}/tests/text/data")

add_test(NAME capi_exports
  COMMAND "${CMAKE_COMMAND}" "-DNM=${CMAKE_NM}" "-DLIBRARY=$<TARGET_FILE:warploom_shared>"
          "-DHEADER=${PROJECT_SOURCE_DIR}/include/warploom/warploom.h"
          -P "${CMAKE_CURRENT_SOURCE_DIR}/exports_test.cmake")
