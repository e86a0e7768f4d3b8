if(WARPLOOM_CUDA)
  add_executable(kernel_bench kernel_bench.cpp)
  target_link_libraries(kernel_bench PRIVATE warploom_cuda_internals)
endif()
