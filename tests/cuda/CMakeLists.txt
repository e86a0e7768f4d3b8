# Only cuda_test finds the stand-in: by an RPATH, which comes before a real driver's folders.
add_library(stand_in_driver SHARED stand_in.cpp stand_in_refusals.cpp)
target_link_libraries(stand_in_driver PRIVATE warploom_cuda_internals)
set_target_properties(stand_in_driver PROPERTIES OUTPUT_NAME cuda SOVERSION 1
  CXX_VISIBILITY_PRESET default LIBRARY_OUTPUT_DIRECTORY "${CMAKE_CURRENT_BINARY_DIR}/stand_in")

add_library(gpu_fault MODULE gpu_fault.cpp)
target_link_libraries(gpu_fault PRIVATE warploom_settings ${CMAKE_DL_LIBS})
target_include_directories(gpu_fault SYSTEM PRIVATE
  $<TARGET_PROPERTY:warploom_cuda_internals,INTERFACE_INCLUDE_DIRECTORIES>)
set_target_properties(gpu_fault PROPERTIES PREFIX "" SUFFIX ""
  LIBRARY_OUTPUT_DIRECTORY "${CMAKE_RUNTIME_OUTPUT_DIRECTORY}")

warploom_test(cuda SOURCES kernel_sets_test.cpp weights_test.cpp USES cuda_internals)
target_link_libraries(cuda_test PRIVATE stand_in_driver)
target_link_options(cuda_test PRIVATE LINKER:--disable-new-dtags)
