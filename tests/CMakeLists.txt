find_package(GTest REQUIRED)

foreach(folder base backend checkpoint scheduler transfer text engine capi)
  add_subdirectory(${folder})
endforeach()
if(WARPLOOM_CUDA)
  add_subdirectory(cuda)
endif()
